"""Sums totals and counts over micro-batches and ranks, and divides them once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from samerun.data.batches import BatchSizes
from samerun.device import scalars
from samerun.device.randomness import digest
from samerun.device.scalars import Scalar
from samerun.distributed.world import World
from samerun.engine.step import measures
from samerun.engine.step.counting import BOXES, SAMPLES, divisor_of
from samerun.engine.step.losses import Counted, LazyTotal, Scales, Terms, scales_of

_CODES = 2**62
_PART = "\0"
"""In a column's name, it separates a value's name from the key of one of its parts."""
_OF_BOXES = f"loss{_PART}{BOXES}"


class Totals(NamedTuple):
    means: dict[str, Scalar]
    """`loss` and the task's metrics over the whole step."""
    divisor: Scalar
    """The count that the loss was divided by."""
    scales: Scales | None = None
    """The scales that the passes must have had, for their gradients to be right."""


class LossReducer:
    def __init__(self, world: World, batch_sizes: BatchSizes) -> None:
        self.world, self.batch_sizes = world, batch_sizes
        self._known_names: dict[int, list[str]] = {}
        self._absent = (scalars.on(world.device, 0.0),) * 2
        self.clear()

    def clear(self, is_dry_run: bool = False) -> None:
        self._rows: dict[int, dict[str, tuple[Scalar, Scalar]]] = {}
        self._measures = measures.Measures(is_dry_run)

    def add(self, index: int, terms: Terms) -> None:
        """Take the terms of one micro-batch. Of the ranks that compute it, only one may add it."""
        device = self.world.device
        row = self._rows[index] = {}
        for name, term in terms.items():
            if isinstance(term, LazyTotal):
                total = term.value.item() * term.count
                row[_column(name, term.key)] = scalars.on(device, total), scalars.on(device, term.count)
            elif isinstance(term, measures.Measure):
                self._measures.add(name, index, term, device)
            elif isinstance(term, Counted):
                for key, part in term.parts.items():
                    row[_column(name, key)] = scalars.on(device, part.total), scalars.on(device, part.count)
            else:
                row[name] = scalars.on(device, term.total), scalars.on(device, term.count)

    def check_values(self) -> tuple[int, int]:
        """For the error sync after the passes: a hash of this rank's names, with its negative to get the range."""
        code = _code_of(mine := frozenset().union(*self._rows.values()))
        return code, -code if mine else -_CODES

    def finish_step(self, largest: Sequence[int]) -> Totals:
        """Takes the largest of the ranks' `check_values`.

        Each micro-batch has its own row, so the sums do not depend on which rank ran it.
        """
        names, device = self._agree_on_names(*largest), self.world.device
        columns: dict[str, tuple[Scalar, Scalar]]
        cells = [value for row in self._rows.values() for name in names for value in row.get(name, self._absent)]
        if not scalars.are_plain(device):
            mine = torch.stack(cells) if cells else torch.zeros(0, dtype=torch.float64, device=device)
            table = self._table_of_all_ranks(mine, len(names))
            totals, counts = table.unbind(2)
            totals, counts = totals.masked_fill(_is_empty_mean(totals, counts), 0.0).sum(0), counts.sum(0)
            if _OF_BOXES in names:
                counts[names.index(_OF_BOXES)].clamp_(min=1.0)
            columns = dict(zip(names, zip((totals / counts).unbind(), counts.unbind(), strict=True), strict=True))
            return self._totals(columns, lambda: table.view(-1).tolist())
        if self.world.size > 1:
            table = self._table_of_all_ranks(torch.tensor(cells, dtype=torch.float64), len(names))
            cells = table.numpy().ravel().tolist()
        columns, width = {}, 2 * len(names)
        for place, name in enumerate(names):
            total, count = _sum_on_host(cells[2 * place :: width], cells[2 * place + 1 :: width])
            count = divisor_of(name.partition(_PART)[2], count)
            columns[name] = scalars.divide(total, count), count
        return self._totals(columns, lambda: cells)

    def _totals(self, columns: Mapping[str, tuple[Scalar, Scalar]], read: Callable[[], list[float]]) -> Totals:
        """`columns` are means and counts. Only for a loss with several counts is the whole table `read`."""
        if len(columns) == 1:  # the usual case, in fewer calls
            ((mean, count),) = columns.values()
            return Totals({"loss": mean}, count)
        of_loss = [name for name in columns if name.partition(_PART)[0] == "loss"]
        if len(of_loss) == 1:
            return Totals(_joined(columns), columns[of_loss[0]][1])
        keys, sizes = [name.partition(_PART)[2] or SAMPLES for name in of_loss], self.batch_sizes
        counts = read()[1::2] if self.batch_sizes.micro_batches > 1 else []
        rows = [dict(zip(keys, counts[first:], strict=False)) for first in range(0, len(counts), len(columns))]
        has_count = sum(columns[name][1] for name in of_loss) > 0
        return Totals(
            _joined(columns), scalars.on(self.world.device, sizes.samples) * has_count, scales_of(rows, sizes)
        )

    def finish_evaluation(self) -> dict[str, float]:
        cells: dict[str, list[Scalar]] = {}
        for row in self._rows.values():
            for name, pair in row.items():
                cells.setdefault(name, []).extend(pair)
        everyone = self.world.cpu_group.gather({name: scalars.read(values) for name, values in cells.items()})
        columns = {}
        for name in _loss_first({name for part in everyone for name in part}):
            values = [value for part in everyone for value in part.get(name, ())]
            total, count = _sum_on_host(values[::2], values[1::2])
            count = divisor_of(name.partition(_PART)[2], count)
            columns[name] = total / count if count else math.nan, count
        return _joined(columns) | self._measures.compute(self.world.cpu_group)

    def _table_of_all_ranks(self, mine: Tensor, names: int) -> Tensor:
        """Micro-batches by names by total and count."""
        table, rows = mine.view(len(self._rows), names, 2), [*self._rows]
        if len(table) < self.batch_sizes.micro_batches:
            own, table = table, table.new_zeros(self.batch_sizes.micro_batches, names, 2)
            if rows:  # which are evenly spaced, so no index has to be sent to the device
                table[rows[0] : rows[-1] + 1 : rows[1] - rows[0] if rows[1:] else 1] = own
        return self.world.sum(table)

    def _agree_on_names(self, most: int, negative_least: int) -> list[str]:
        """The names that any rank has in this step: a metric may be missing from some micro-batches."""
        if most == -negative_least and most in self._known_names:
            return self._known_names[most]
        names = frozenset().union(*self.world.cpu_group.gather(frozenset().union(*self._rows.values())))
        return self._known_names.setdefault(_code_of(names), _loss_first(names))


@lru_cache
def _code_of(names: frozenset[str]) -> int:
    return digest(*sorted(names)) % _CODES if names else 0


def _column(name: str, key: str) -> str:
    return name if key == SAMPLES else f"{name}{_PART}{key}"


def _loss_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.partition(_PART)[0] != "loss", name))


def _joined(columns: Mapping[str, tuple[Scalar, Scalar]]) -> dict[str, Scalar]:
    """Each value as the sum of the means of its parts, of which one may have had nothing to count."""
    parts: dict[str, list[tuple[Scalar, Scalar]]] = {}
    for name, column in columns.items():
        parts.setdefault(name.partition(_PART)[0], []).append(column)
    return {
        name: own[0][0] if len(own) == 1 else sum(_zero_if_empty(*part) for part in own) for name, own in parts.items()
    }


def _zero_if_empty(mean: Scalar, count: Scalar) -> Scalar:
    return mean.masked_fill(count == 0, 0.0) if isinstance(mean, Tensor) else mean if count else 0.0


def _is_empty_mean(total: Scalar, count: Scalar) -> Scalar:
    # In Mean(loss * n, n) with n = 0, PyTorch's mean over nothing is NaN, and so is the total.
    return (count == 0) & (total != total)


def _sum_on_host(totals: list[float], counts: list[float]) -> tuple[float, float]:
    """With the same bits in any order."""
    if not all(counts):
        totals = [total for total, count in zip(totals, counts, strict=True) if not _is_empty_mean(total, count)]
    return _exact_sum(totals), _exact_sum(counts)


def _exact_sum(values: Sequence[float]) -> float:
    try:
        return math.fsum(values)
    except (OverflowError, ValueError):  # the sum is not finite
        return sum(values)
