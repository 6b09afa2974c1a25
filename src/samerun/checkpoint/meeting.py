"""Where the ranks that are left meet after their connections are cut: in files in the run folder.

That needs neither rank 0 nor a network between them. And as a file can be created only once, ranks on both sides of a
cut link come to one plan. Only one rank reads what all have written, and messages are JSON, so nothing is unpickled.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from samerun.errors import CheckpointError
from samerun.storage import storage_of

T = TypeVar("T")
Decide = Callable[[Mapping[int, Any], float], Any]
"""From the answers so far, by rank, and the seconds since the last one came: the plan, or None to wait for more."""

_CHAIRS = 3
_SECONDS_BETWEEN_CHAIRS = 3.0
"""A further rank starts to read the answers, in case the one that does has died too."""
_SECONDS_TO_CONFIRM = 8.0
_READERS = 32
_END = "end"


class Adjourned(Exception):
    """Another rank has ended the meeting, and says why itself."""

    def __init__(self, meets_again: bool) -> None:
        self.meets_again = meets_again


class Meeting:
    """After `convene` and `seat`, it has the collectives of a `CpuGroup`."""

    def __init__(self, folder: Path, rank: int, ranks: int, timeout_seconds: float) -> None:
        self._folder, self._storage, self._rank, self._timeout_seconds = (
            folder,
            storage_of(folder),
            rank,
            timeout_seconds,
        )
        self._shortest_pause = 0.01 + ranks / 5000  # so that all of them together poll at a rate that a store can bear
        self._members: Sequence[int] = ()
        self._calls = 0

    @property
    def rank(self) -> int:
        return self._members.index(self._rank)

    @property
    def size(self) -> int:
        return len(self._members)

    def convene(self, answer: Any, decide: Decide) -> Any:
        """The plan, which is the same for all who come, however late."""
        self._put(f"answers/{self._rank}", answer)
        answers: dict[int, Any] = {}
        is_chair, turn, heard_at = False, 0, 0.0
        polls = self._polling(self._timeout_seconds)
        while True:
            waited, names = next(polls)
            if "plan" in names:
                with suppress(json.JSONDecodeError):  # it is being written
                    return self._get("plan")
            elif is_chair:
                heard_at = waited if self._collect("answers", answers) else heard_at
                if (plan := decide(answers, waited - heard_at)) is not None:
                    self._create("plan", plan)
            elif turn < _CHAIRS and waited >= turn * _SECONDS_BETWEEN_CHAIRS:
                is_chair = f"chair-{turn}" not in names and self._create(f"chair-{turn}", self._rank)
                turn += 1

    def seat(self, members: Sequence[int]) -> None:
        """The first of them is rank 0 of the collectives. Any other rank waits here until they have finished.

        The ranks of a failing host may answer and then die. So the members first confirm that they are still there.
        """
        self._members = members
        if self._rank not in members:
            for _, names in self._polling(self._timeout_seconds):
                if _END in names:
                    raise Adjourned(meets_again=False)
        try:
            self.gather_to_first(None, _SECONDS_TO_CONFIRM)
            self._broadcast(None, 2 * _SECONDS_TO_CONFIRM)
        except CheckpointError:
            self._create(_END, "again")
            raise Adjourned(meets_again=True) from None

    def end(self) -> None:
        self._create(_END, "done")

    def on_first(self, work: Callable[[], T]) -> T:
        with self.ending_on_errors():
            return self._broadcast(work() if self.rank == 0 else None)

    def on_each(self, work: Callable[[], T]) -> list[T]:
        with self.ending_on_errors():
            return self.gather(work())

    def gather(self, value: T) -> list[T]:
        return self._broadcast(self.gather_to_first(value))

    def largest(self, values: Sequence[int]) -> list[int]:
        return self._broadcast([*map(max, zip(*self.gather_to_first(values), strict=True))])

    def gather_to_first(self, value: T, seconds: float | None = None) -> list[T]:
        self._calls += 1
        if self.rank:
            self._put(f"to-first-{self._calls}/{self._rank}", value)
            return []
        values, polls = {self._rank: value}, self._polling(seconds or self._timeout_seconds)
        while len(values) < self.size:
            next(polls)
            self._collect(f"to-first-{self._calls}", values)
        return [values[rank] for rank in self._members]

    @contextmanager
    def ending_on_errors(self) -> Iterator[None]:
        """So that the others do not wait for this rank."""
        try:
            yield
        except Exception:
            self._create(_END, "failed")
            raise

    def _broadcast(self, value: Any, seconds: float | None = None) -> Any:
        self._calls += 1
        name = f"from-first-{self._calls}"
        if self.rank == 0:
            if self.size > 1:
                self._put(name, value)
            return value
        next(names for _, names in self._polling(seconds or self._timeout_seconds) if name in names)
        return self._get(name)

    def _polling(self, seconds: float) -> Iterator[tuple[float, list[str]]]:
        """The seconds so far, and the folder's names. A listing is fresh on NFS too, where a look-up is cached."""
        started = time.monotonic()
        while (waited := time.monotonic() - started) < seconds:
            names = self._storage.names(self._folder)
            with suppress(json.JSONDecodeError):
                if _END in names and (how := self._get(_END)) != "done":
                    raise Adjourned(meets_again=how == "again")
                yield waited, names
            time.sleep(self._shortest_pause + min(waited / 20, 0.5))
        raise CheckpointError(f"A further rank has not answered for {seconds:g} seconds.")

    def _collect(self, name: str, values: dict[int, Any]) -> bool:
        """Add what has come from further ranks. Returns whether there was any."""
        ranks = {int(entry) for entry in self._storage.names(self._folder / name) if entry.isdecimal()} - values.keys()
        with ThreadPoolExecutor(_READERS) as pool:
            values |= zip(ranks, pool.map(lambda rank: self._get(f"{name}/{rank}"), ranks), strict=True)
        return bool(ranks)

    def _put(self, name: str, value: Any) -> None:
        self._storage.make_folder((self._folder / name).parent)
        self._storage.replace(self._folder / name, json.dumps(value).encode())

    def _get(self, name: str) -> Any:
        return json.loads(self._storage.read(self._folder / name))

    def _create(self, name: str, value: Any) -> bool:
        """Whether this rank was the first to."""
        try:
            self._storage.create(self._folder / name, json.dumps(value).encode())
        except OSError:
            return False
        return True
