import pytest

from medvit.errors import MedvitError
from medvit.io.documents import MAX_YAML_BYTES, read_json, read_text, read_yaml


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return tmp_path / "file"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_keep_their_accents(saved, encoding):
    for word in ["", "é", "Müller", "tumeur bénigne", "größe", "€5", "°", "±", "“x”", "São João"]:
        for text in (word, f"a: {word}\n", f"image,label\r\na.nii,{word}\r\n"):
            assert read_text(saved(text, encoding)) == text


def test_binary_and_missing_files_are_refused(saved, tmp_path):
    with pytest.raises(MedvitError, match="not text"):
        read_text(saved("PK\3\4\0\0"))
    with pytest.raises(MedvitError, match="absent.json cannot be read"):
        read_json(tmp_path / "absent.json")


def test_yaml_scalars_mean_what_people_mean(saved):
    found = read_yaml(saved("[1e-4, 1E3, .5, -3, 10_000, 010, 1:30, 2024-01-31, 2024_01_31, false, null, '1e-4']"))
    assert found == [0.0001, 1000.0, 0.5, -3, 10000, "010", "1:30", "2024-01-31", "2024_01_31", False, None, "1e-4"]


def test_yaml_merges_can_be_overridden(saved):
    found = read_yaml(saved("a: &a {x: 1, y: 2}\nb: &b\n  <<: *a\n  y: 3\nc: {<<: *b}"))
    assert found["b"] == found["c"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(30))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100))
REFUSED = {
    "duplicate yaml key": (read_yaml, "a: 1\nb: 2\na: 3\n", "line 3: the key 'a' is given twice"),
    "yaml syntax": (read_yaml, "a: 1\n\tb: 2\n", "line 2"),
    "python tag": (read_yaml, "a: !!python/name:len", "line 1"),
    "aliases": (read_yaml, BOMB, "expands to more than"),
    "merges": (read_yaml, MERGE_BOMB, "expands to more than"),
    "nesting through aliases": (read_yaml, CHAIN, "nested more than"),
    "cycle": (read_yaml, "a: &a [*a]", "contains itself"),
    "deep yaml": (read_yaml, "[" * 100_000, "nested more than"),
    "large yaml": (read_yaml, "#" * (MAX_YAML_BYTES + 1), "larger than 1 MiB"),
    "duplicate json key": (read_json, '{"x": {"a": 1, "b": 1, "b": 2}}', "'b' is given twice"),
    "json syntax": (read_json, '{\n"a": 1\n"b": 2}', "line 3"),
    "deep json": (read_json, "[" * 70 + "]" * 70, "nested more than"),
    "very deep json": (read_json, "[" * 100_000, "nested more than"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_documents_are_refused_by_cause(saved, name):
    read, text, message = REFUSED[name]
    with pytest.raises(MedvitError, match=message):
        read(saved(text))
