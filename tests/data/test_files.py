"""The one walk through a folder, whose order decides the samples of stored runs."""

from pathlib import Path

from samerun.data.files import walk


def test_a_walk_is_sorted_in_each_folder_and_follows_links_that_do_not_lead_back(tmp_path):
    for name in "data/b", "data/a.txt", "data/a/z", "data/B", "data/.hidden/x", "data/a/Thumbs.db", "other/y":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "data/a/up").symlink_to(tmp_path / "data")
    (tmp_path / "data/link").symlink_to(tmp_path / "other")

    def names(**options):
        return [Path(path).relative_to(tmp_path / "data").as_posix() for path in walk(tmp_path / "data", **options)]

    assert names() == ["B", "a/z", "a.txt", "b", "link/y"]
    assert names(key=str.swapcase) == ["a/z", "a.txt", "b", "link/y", "B"]
