"""The token cache: made once, never stale, safe among processes, and no burden on memory."""

import errno
import fcntl
import multiprocessing
import os
import pickle
import resource
import signal
import time
import tracemalloc

import psutil
import pytest

from samerun import InputError
from samerun.data import cache as data_cache
from samerun.tasks.language_model import make_task
from samerun.text import tokenising

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "data.txt"
    path.write_text("first")
    return path


def rows(path, context=8):
    return make_task(data=path, context=context, val_share=0).train_data


def text(path, context=8):
    return bytes(t for row in rows(path, context) for t in row["targets"].tolist() if 0 <= t < 256).decode()


def after_reading(monkeypatch, action):
    """Runs `action` in the middle of each tokenisation."""
    read = tokenising.read_documents

    def read_then_act(*arguments):
        yield from read(*arguments)
        action()

    monkeypatch.setattr(tokenising, "read_documents", read_then_act)


def test_text_is_tokenised_once_for_any_context(data, monkeypatch):
    reads = []
    after_reading(monkeypatch, lambda: reads.append(1))
    assert [text(data, context) for context in (8, 8, 2)] == ["first"] * 3
    assert len(reads) == 1


@pytest.mark.parametrize("remembered", [False, True], ids=["small", "large"])
def test_a_change_that_keeps_size_and_date_is_noticed(data, cache, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(data_cache, "_LARGE_BYTES", 0)
        monkeypatch.setattr(data_cache, "_SETTLED_NS", 20_000_000)
        time.sleep(0.03)
    before = data.stat()
    assert text(data) == "first"
    assert (cache / "digests").exists() == remembered
    data.write_text("other")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.03)
    assert text(data) == "other"


def test_a_file_that_changes_while_it_is_read_leaves_nothing(data, cache, monkeypatch):
    after_reading(monkeypatch, lambda: data.write_text("other"))
    with pytest.raises(InputError, match="changed while it was being read"):
        text(data)
    assert [path.suffix for path in (cache / "tokens").iterdir()] == [".lock"]


@pytest.mark.parametrize("locks", [True, False])
def test_ranks_that_start_together_all_get_the_tokens(data, tmp_path, monkeypatch, locks):
    def note_and_linger():
        (tmp_path / f"read-{os.getpid()}").touch()
        time.sleep(0.1)

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def rank():
        assert text(data) == "first"

    after_reading(monkeypatch, note_and_linger)
    if not locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    ranks = [FORK.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    if locks:
        assert len(list(tmp_path.glob("read-*"))) == 1


def test_a_killed_writer_leaves_nothing_that_blocks_or_is_trusted(data, cache, monkeypatch):
    def writer():
        after_reading(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        text(data)

    process = FORK.Process(target=writer)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert list(cache.glob("*/*.partial"))
    assert text(data) == "first"
    assert not list(cache.glob("*/*.partial"))


@pytest.mark.parametrize("name", ["tokens", "offsets", "train.chunks", "sizes.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2)], ids=["purged", "cut"])
def test_a_damaged_entry_is_built_again(data, cache, name, damage):
    text(data)
    damage(next(cache.glob(f"*/*/{name}")))
    assert text(data) == "first"


def test_where_the_cache_is(data, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", str(data / "cache"))
    with pytest.raises(InputError, match="Set the environment variable SAMERUN_CACHE"):
        text(data)
    monkeypatch.delenv("SAMERUN_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for xdg, folder in (str(tmp_path / "xdg"), "xdg/samerun"), ("", ".cache/samerun"):
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        text(data)
        assert (tmp_path / folder / "tokens").is_dir()


def test_only_its_owner_can_read_it(data, cache):
    text(data)
    assert not [path for path in [cache, *cache.rglob("*")] if path.stat().st_mode & 0o077]
    for path in cache, *cache.rglob("*"):
        path.chmod(0o755)
    text(data)
    assert {path.stat().st_mode & 0o777 for path in cache.iterdir()} == {0o700}


@pytest.mark.slow
def test_a_mixture_of_250_sources_needs_few_open_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # 3,500 of them would take most of the time
    sources = {tmp_path / f"{number}.csv": 1 for number in range(250)}
    for path in sources:
        path.write_text(f"text\na{path.stem}\nb{path.stem}\n")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        task = make_task(data=sources, context=8, packing=False)
        read = [bytes(row["targets"][:-1].tolist()) for row in [*task.train_data, *task.val_data]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sorted(read) == sorted(f"{letter}{number}".encode() for letter in "ab" for number in range(250))


def test_rows_pickle_without_their_tokens(data):
    data.write_text("abc" * 100_000)
    original = rows(data, 512)
    pickled = pickle.dumps(original)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[100]["tokens"].tolist() == original[100]["tokens"].tolist()


def test_a_corpus_is_not_in_memory_while_it_is_tokenised_or_after_an_epoch(data):
    size = 32 << 20
    data.write_bytes(b"x" * size)
    tracemalloc.start()
    try:
        dataset = rows(data, 16_384)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 3
    before = psutil.Process().memory_info().rss
    assert sum(int((row["targets"].numpy() == ord("x")).sum()) for row in dataset) == size
    assert psutil.Process().memory_info().rss - before < size / 3
