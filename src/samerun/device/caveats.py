"""Caveats of a layout: notes for the run's summary, with a kind that code can act on, and warnings."""

import warnings
from dataclasses import dataclass
from enum import Enum, auto


class CaveatKind(Enum):
    SYNC_BATCHNORM = auto()
    """Everything depends on the number of data ranks."""
    ROUNDING = auto()
    """Some kernels or types round otherwise than they do elsewhere."""
    COST = auto()
    """It is the same run, but slower or larger than the settings suggest."""


@dataclass(frozen=True)
class Caveat:
    kind: CaveatKind
    text: str


def warn(rank: int, text: str) -> None:
    """For a caveat that shows only once the user's code runs. All ranks call it, and only rank 0 warns."""
    if rank == 0:
        warnings.warn(text, stacklevel=2)
