"""Mixes map-style datasets in fixed proportions, and keeps each one's position when a resume changes the data."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, TypedDict

from torch.utils.data import DataLoader, Dataset, IterableDataset

from samerun.data.order import Permutation
from samerun.device.randomness import digest
from samerun.errors import InputError

_MOST_PARTS = 100_000
"""The sources take turns in a pattern that repeats. It is held in memory, so finer shares are rounded."""


class Start(TypedDict):
    """The point at which a resume last changed the training data."""

    samples: int
    """Consumed before it."""
    sources: list[list[Any]]
    """For each source, the key of its order and the samples that it had given."""


class MixtureIndex(NamedTuple):
    """Identifies one sample of a mixture."""

    source: str
    epoch: int
    """The source's own."""
    sample: int

    def __str__(self) -> str:
        return f"{self.sample} of {self.source}"


class Mixture(Dataset[Any]):
    """`Mixture({"web": (dataset, 3), "code": (dataset, 1)})` gives three samples of web for each one of code.

    Each source is read through shuffled epochs of its own. The mixture's length is the sum of theirs.
    """

    def __init__(self, sources: Mapping[str, tuple[Any, float]]) -> None:
        if not (isinstance(sources, Mapping) and sources):
            raise InputError('A Mixture takes names with a dataset and its share, as in {"web": (dataset, 3)}.')
        for name, entry in sources.items():
            _check(name, entry)
        self.datasets = {name: dataset for name, (dataset, _) in sources.items()}
        self._names, self._lengths = list(sources), [len(dataset) for dataset in self.datasets.values()]
        self._shares = _whole_shares({name: share for name, (_, share) in sources.items()})
        self._pattern = _pattern(self._shares)

    @property
    def samerun_fingerprint(self) -> str:
        return "mixture of " + ", ".join(f"{share} x {content}" for _, share, _, content in self.described)

    @property
    def described(self) -> list[list[Any]]:
        """Each source's name, share, length and fingerprint."""
        contents = [getattr(dataset, "samerun_fingerprint", None) for dataset in self.datasets.values()]
        parts = zip(self._names, self._shares, self._lengths, contents, strict=True)
        return [[name, share, length, content or f"{length} samples"] for name, share, length, content in parts]

    def __len__(self) -> int:
        return sum(self._lengths)

    def __getitem__(self, position: int) -> Any:
        """Without shuffling."""
        source, _, sample = self.index_at(range(len(self))[position], None)
        return self.datasets[source][sample]

    def index_at(self, position: int, seed: int | None, start: Start | None = None) -> MixtureIndex:
        repeats, turn = divmod(position, len(self._pattern))
        source, before = self._pattern[turn]
        length, (key, given) = self._lengths[source], start["sources"][source] if start else (source, 0)
        epoch, place = divmod(given + repeats * self._shares[source] + before, length)
        sample = place if seed is None else shuffled(length, seed, key, epoch)[place]
        return MixtureIndex(self._names[source], epoch, sample)


class MixedEpoch:
    """The indices of one epoch of a mixture. Each source continues from where the previous epoch left it."""

    def __init__(self, mixture: Mixture, seed: int | None, epoch: int, start: Start | None) -> None:
        self._mixture, self._seed, self._start = mixture, seed, start
        self._positions = range(epoch * len(mixture), (epoch + 1) * len(mixture))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, place: int) -> MixtureIndex:
        return self._mixture.index_at(self._positions[place], self._seed, self._start)


@lru_cache(maxsize=256)
def shuffled(length: int, seed: int, key: int | None, epoch: int) -> Permutation:
    """`key` is None for plain data. A source goes by its number, as its name may be a path that has moved."""
    return Permutation(length, seed if key is None else digest(seed, "mixture", key), epoch)


def turns_taken(shares: Sequence[int], samples: int) -> list[int]:
    """How many of a mixture's first samples each source gives."""
    repeats, turns = divmod(samples, sum(shares))
    more = Counter(source for source, _ in _pattern(shares)[:turns])
    return [repeats * share + more[source] for source, share in enumerate(shares)]


def _check(name: str, entry: Any) -> None:
    if not (isinstance(entry, tuple | list) and len(entry) == 2):
        raise InputError(f"The Mixture's source {name!r} must be a dataset and its share, as in (dataset, 3).")
    dataset, share = entry
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_indexed or isinstance(dataset, str | bytes | Mapping | IterableDataset | DataLoader | Mixture):
        raise InputError(
            f"The Mixture's source {name!r} is a {type(dataset).__name__}. Give a plain map-style dataset."
        )
    if not len(dataset):
        raise InputError(f"The Mixture's source {name!r} is empty. Leave it out.")
    if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) < math.inf:
        raise InputError(f"The share of {name!r} is {share!r}. Give a number above 0, or leave the source out.")


def _whole_shares(shares: Mapping[str, float]) -> list[int]:
    exact = [Fraction(float(share)).limit_denominator(10**12) for share in shares.values()]
    total = sum(exact) or 1
    parts = min(math.lcm(*((share / total).denominator for share in exact)), _MOST_PARTS)
    whole = [round(share / total * parts) for share in exact]
    if 0 in whole:
        name = list(shares)[whole.index(0)]
        raise InputError(f"The share of {name!r} is under one part in {_MOST_PARTS:,}. Raise it, or leave it out.")
    return whole


def _pattern(shares: Sequence[int]) -> list[tuple[int, int]]:
    """For each turn, its source and that source's earlier turns. Stored runs depend on it, so it must never change.

    A source's next sample has a first and a last turn that keep its count within one of its share. The one whose
    last turn comes soonest goes first, which meets them all (Baruah and others, "Proportionate progress", 1996).
    """
    total, pattern = sum(shares), []
    waiting = [(0, source, 0) for source in range(len(shares))]
    ready: list[tuple[int, int, int]] = []
    for turn in range(total):
        while waiting and waiting[0][0] <= turn:
            _, source, had = heapq.heappop(waiting)
            heapq.heappush(ready, (-(-(had + 1) * total // shares[source]), source, had))
        _, source, had = heapq.heappop(ready)
        pattern.append((source, had))
        heapq.heappush(waiting, ((had + 1) * total // shares[source], source, had + 1))
    return pattern


Source = Sequence[Any]
"""Its name, share, length and fingerprint, as `Mixture.described` has them. Plain data is one, with the name ""."""


def start_after_change(start: Start | None, samples: int, old: Sequence[Source], new: Sequence[Source]) -> Start:
    """A source that was there before continues from where it was, in its own order. A new one starts from 0."""
    taken = turns_taken([share for _, share, _, _ in old], samples - (start["samples"] if start else 0))
    before: list[list[Any]] = [[None if name == "" else number, 0] for number, (name, *_) in enumerate(old)]
    before = start["sources"] if start else before
    unused, sources = list(range(len(old))), []
    next_key = 1 + max(key or 0 for key, _ in before)
    for number, source in enumerate(new):
        fitting = (n for is_same in (_has_same_name, _has_same_content) for n in unused if is_same(old[n], source))
        if (found := next(fitting, None)) is None:
            sources.append([next_key + number, 0])
        else:
            unused.remove(found)
            sources.append([before[found][0], before[found][1] + taken[found]])
    return {"samples": samples, "sources": sources}


def is_same_stream(old: Source, new: Source) -> bool:
    """Whether the saved place still holds. Corrected labels, or another buffer for the same shards, leave it so."""
    is_of_same_shards = old[3].partition(", buffer ")[0] == new[3].partition(", buffer ")[0]
    return bool(is_of_same_shards or (old[2] is not None and old[2] == new[2]))


def _has_same_name(old: Source, new: Source) -> bool:
    """The length must match too, but not the content: corrected labels do not make it another source."""
    return bool(old[0] == new[0] and old[2] == new[2])


def _has_same_content(old: Source, new: Source) -> bool:
    """For a source whose name is a path that has moved."""
    return bool(old[3] == new[3])
