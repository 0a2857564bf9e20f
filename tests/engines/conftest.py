import pytest

from tests.engines import runs


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return runs.make_data(tmp_path_factory.mktemp("data"))
