"""`disk.replacing`: a file or a folder appears whole or not at all."""

import pytest

from samerun.storage import disk


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(FileNotFoundError), disk.replacing(path):
        pass
    with pytest.raises(ZeroDivisionError), disk.replacing(path) as partial:
        partial.write_text("new") / 0
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"file": "old"}


def test_of_two_writers_of_a_folder_the_first_to_finish_wins(tmp_path):
    def write(folder, text):
        (folder / "inner").mkdir(parents=True)
        (folder / "inner/file").write_text(text)

    def race():
        with disk.replacing(path, unique=True) as slow:
            write(slow, "slow")
            with disk.replacing(path, unique=True) as fast:
                write(fast, "fast")
                assert not path.exists()

    path = tmp_path / "folder"
    with pytest.raises(OSError, match=r"not empty|exists"):
        race()
    assert list(tmp_path.iterdir()) == [path]
    assert (path / "inner/file").read_text() == "fast"


def test_only_the_partials_of_that_path_are_removed(tmp_path):
    writers = [disk.replacing(tmp_path / name, unique=True) for name in ("a[1]", "a1")]
    partials = [writer.__enter__() for writer in writers]  # as if their processes were killed now
    for partial in partials:
        partial.mkdir()
    disk.remove_partials(tmp_path / "a[1]")
    assert list(tmp_path.iterdir()) == partials[1:]
