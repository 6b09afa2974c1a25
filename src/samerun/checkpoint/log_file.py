"""A run's metrics.jsonl. An object store cannot append, so there it is kept locally and uploaded with each save."""

import itertools
import json
import logging
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from samerun.storage import disk, storage_of

METRICS = "metrics.jsonl"

_BYTES_IN_MEMORY = 2**22
_Position = tuple[float, bool]
"""A line's step, and whether it is that step's evaluation."""

logger = logging.getLogger("samerun")


class LogCopy:
    """Every rank keeps the lines that may not be stored yet, so that none is lost with rank 0. One may come again."""

    def __init__(self) -> None:
        self._parts: deque[IO[bytes]] = deque()
        weakref.finalize(self, _close_all, self._parts)
        self.note_save()

    def note_save(self) -> None:
        """A save begins. So the one before it has ended, and has stored the lines that it found."""
        if len(self._parts) == 2:
            self._parts.popleft().close()
        self._parts.append(tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY))  # noqa: SIM115

    def append(self, text: str) -> None:
        with disk.writing("the log's copy in the temporary folder"):
            self._parts[-1].write(text.encode())

    def lines_from(self, first: _Position) -> dict[_Position, bytes]:
        """The last form of each."""
        for part in self._parts:
            part.seek(0)
        return {position: line for part in self._parts for line in part if (position := _position_of(line)) >= first}


def _close_all(files: Iterable[IO[bytes]]) -> None:
    for file in files:
        file.close()


class LogFile:
    """Only rank 0 uses it, or the rank that saves in its place."""

    def __init__(self, run_dir: Path, require_locked: Callable[[], None]) -> None:
        self.is_handed_over: Callable[[], bool] = lambda: False
        """Whether another rank may be completing it, as it takes this one for lost."""
        self.inherited: Path | None = None
        """The log of the run that this one goes on from, in another folder."""
        self._path, self._storage, self._require_locked = run_dir / METRICS, storage_of(run_dir), require_locked
        self._temporary: BinaryIO | None = None
        self._temporary_lock = threading.Lock()
        self._unwritten = b""

    def rewind(self, step: int, has_pending_evaluation: bool = False) -> bytes:
        """Drop what was logged after `step`, and any partial line. A log that would lose more is backed up first.

        The line of a pending evaluation goes too: an earlier launch may have logged it, and saved nothing since.
        Returns the last line that is left.
        """
        inherited, self.inherited = self.inherited, None
        with disk.writing(self._path):
            if not (self._storage.is_file_system or self._temporary):
                self._open_temporary()
                self._copy_from(self._path)
            if inherited and inherited.resolve() != self._path.resolve() and storage_of(inherited).exists(inherited):
                self._truncate((-1, True))
                self._copy_from(inherited)
            return self._truncate((step, not has_pending_evaluation)) if self._temporary or self._path.exists() else b""

    def complete(self, copy: LogCopy, step: int, has_pending_evaluation: bool) -> None:
        """Add what rank 0 had not written or uploaded, up to `step`."""
        self.is_handed_over, self.inherited, self._unwritten = lambda: False, None, b""
        last = self.rewind(step, has_pending_evaluation)
        lines = copy.lines_from(_position_of(last) if last else (0, False))
        # Hooks may have added to that line on one rank and not the other. `amend` will find it by this rank's values.
        if own := lines.pop(_position_of(last), None):
            self.amend(last.decode(), json.dumps(json.loads(last) | json.loads(own)) + "\n")
        wanted = sorted(position for position in lines if position <= (step, not has_pending_evaluation))
        self.append("".join(lines[position].decode() for position in wanted))

    def append(self, text: str) -> None:
        """Text that cannot be written now, as on a full disk, is written by the next call."""
        if self.is_handed_over():
            return
        self._unwritten += text.encode()
        if self._storage.is_file_system:
            self._require_locked()
        with disk.writing(self._path), self._opened() as file:
            end = file.seek(0, os.SEEK_END)
            try:
                left = memoryview(self._unwritten)
                while left:
                    left = left[os.write(file.fileno(), left) :]
            except OSError:
                file.truncate(end)
                raise
        self._unwritten = b""

    def amend(self, start: str, text: str) -> None:
        """Put `text` in place of the last line, if that begins with `start`, and else after it."""
        if self.is_handed_over():
            return
        self.append("")
        with disk.writing(self._path), self._opened() as file:
            if file.seek(0, os.SEEK_END):
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    last = content[(place := content.rfind(b"\n", 0, len(content) - 1) + 1) :]
                if last.startswith(start.encode()):
                    file.truncate(place)
        self.append(text)

    def flush(self) -> None:
        if self._temporary:
            with self._opened() as file:
                content = file.read()
            self._storage.replace(self._path, content)
        elif self._storage.exists(self._path):
            self._storage.flush(self._path)

    def lines(self) -> list[dict[str, Any]]:
        """Until `rewind` is called, they may go past the step that this launch starts from."""
        if self.inherited or not self._temporary:
            return [*stored_lines(self.inherited or self._path)]
        with self._opened() as file:
            return [*_parsed(file.read().splitlines())]

    def _open_temporary(self) -> None:
        self._temporary = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._temporary.close)

    def _copy_from(self, source: Path) -> None:
        with (
            suppress(FileNotFoundError),
            storage_of(source).local_copy(source) as copy,
            copy.open("rb") as content,
            self._opened() as file,
        ):
            shutil.copyfileobj(content, file)

    def _truncate(self, last: _Position) -> bytes:
        """Drop the lines after `last`, and give the new last one. It reads from the end, so a long log is as quick."""
        with self._opened() as file:
            if not (size := file.seek(0, os.SEEK_END)):
                return b""
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                end, is_garbled = content.rfind(b"\n") + 1, False
                while end:
                    start = content.rfind(b"\n", 0, end - 1) + 1
                    if (found := _position_of(content[start:end])) <= last:
                        break
                    end, is_garbled = start, is_garbled or found[0] == math.inf
                if is_garbled or not end:
                    self._back_up(content[:])
                left = content[start:end] if end else b""
            if end < size:
                file.truncate(end)
        return left

    def _back_up(self, content: bytes) -> None:
        paths = (self._path.with_name(f"metrics.old-{number}.jsonl") for number in itertools.count(1))
        self._storage.replace(path := next(path for path in paths if not self._storage.exists(path)), content)
        logger.warning("%s has lines that no checkpoint goes on from. It is set aside as %s.", self._path, path.name)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if self._temporary:
            with self._temporary_lock, open(self._temporary.fileno(), "r+b", buffering=0, closefd=False) as file:
                file.seek(0)
                yield file
        else:
            with self._path.open("a+b", buffering=0) as file:
                yield file


class TemporaryLog(LogFile):
    """For a run without a folder. Its file has no name, and goes when it does."""

    def __init__(self, parent_dir: Path | None, first_step: int) -> None:
        """It goes on from the log of the run in `parent_dir`, after `first_step`."""
        super().__init__(Path(tempfile.gettempdir()), lambda: None)
        self._parent_dir, self._first_step = parent_dir, first_step
        self._open_temporary()

    def flush(self) -> None:
        pass

    def lines(self) -> list[dict[str, Any]]:
        own, earlier = super().lines(), stored_lines(self._parent_dir / METRICS) if self._parent_dir else ()
        # The evaluation of `first_step` may have been pending, and is then among its own lines.
        end = min([(self._first_step + 1, False), *map(_position, own[:1])])
        return [line for line in earlier if _position(line) < end] + own


def stored_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A log's lines, but for any that is garbled or still being written."""
    storage = storage_of(path)
    with disk.reading(path), suppress(FileNotFoundError), storage.local_copy(path) as copy, copy.open("rb") as file:
        yield from _parsed(file)


def _parsed(texts: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for text in texts:
        try:
            line = json.loads(text)
        except ValueError:
            continue
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield line


def _position(line: dict[str, Any]) -> _Position:
    return float(line["step"]), "samples" not in line


def _position_of(text: bytes) -> _Position:
    try:
        return _position(json.loads(text))
    except (ValueError, KeyError, TypeError):
        return math.inf, False
