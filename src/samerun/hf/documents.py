"""Where the documents lie in the rows that a Transformers model is being called with."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import torch
from torch import Tensor

from samerun.internals.core import holds_values
from samerun.text.row_parts import WHOLE, Rows

current: ContextVar["Documents | None"] = ContextVar("documents", default=None)
"""None in any call but those of samerun's loss, such as one from `generate`."""


class Documents:
    def __init__(self, tokens: Tensor, positions: Tensor | None, part: Rows = WHOLE) -> None:
        """Of whole rows, though the model gets only its `part`. Without `positions`, each row is one document."""
        self.part = part
        self.is_packed, (self.rows, self.length) = positions is not None, tokens.shape
        self.positions = (
            torch.arange(self.length, device=tokens.device).expand_as(tokens) if positions is None else positions
        )

    @cached_property
    def places(self) -> list[tuple[int, slice]]:
        """Each document's row and tokens. A row's padding counts as one. On a GPU this needs one sync."""
        if not (self.is_packed and holds_values(self.positions)):
            return [(row, slice(0, self.length)) for row in range(self.rows)]
        starts = ([0, *((row[1:] == 0).nonzero()[:, 0] + 1).tolist(), self.length] for row in self.positions.cpu())
        return [(row, slice(*bounds)) for row, own in enumerate(starts) for bounds in itertools.pairwise(own)]


@contextmanager
def running_on(documents: Documents | None) -> Iterator[None]:
    token = current.set(documents)
    try:
        yield
    finally:
        current.reset(token)
