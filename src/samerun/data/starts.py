"""Where each source of the training data goes on, when a resume has changed the data or a mixture's shares."""

from collections.abc import Sequence
from typing import Any

from samerun.data.mixture import Start, turns_taken

Source = Sequence[Any]
"""Its name, share, length and fingerprint, as `Mixture.described` has them. Plain data is one, with the name ""."""


def start_after_change(start: Start | None, samples: int, old: Sequence[Source], new: Sequence[Source]) -> Start:
    """A source that was there before goes on from where it was, in its own order. Any other starts at its start."""
    taken = turns_taken([share for _, share, _, _ in old], samples - (start["samples"] if start else 0))
    before: list[list[Any]] = [[None if name == "" else number, 0] for number, (name, *_) in enumerate(old)]
    before = start["sources"] if start else before
    unused, sources = list(range(len(old))), []
    next_key = 1 + max(key or 0 for key, _ in before)
    for number, source in enumerate(new):
        fitting = (n for is_same in (_has_its_name, _has_its_content) for n in unused if is_same(old[n], source))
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


def _has_its_name(old: Source, new: Source) -> bool:
    """And its length. Corrected labels do not make it other data."""
    return bool(old[0] == new[0] and old[2] == new[2])


def _has_its_content(old: Source, new: Source) -> bool:
    """A name may be a path, which has moved."""
    return bool(old[3] == new[3])
