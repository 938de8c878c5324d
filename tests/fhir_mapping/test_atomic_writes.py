import pytest

from fhir_mapping.atomic_writes import write_atomically


def test_file_is_replaced_only_when_block_ends(tmp_path):
    (path := tmp_path / "list.csv").write_text("old")
    with write_atomically(path) as temp_path:
        temp_path.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


def test_failed_write_keeps_file_and_removes_temp_directory(tmp_path):
    (path := tmp_path / "list.csv").write_text("old")

    def write_and_fail():
        with write_atomically(path) as temp_path:
            temp_path.write_text("partial")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
