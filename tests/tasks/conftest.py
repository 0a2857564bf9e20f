import pytest

from tests import synthetic


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return synthetic.table_data(tmp_path_factory.mktemp("table"))
