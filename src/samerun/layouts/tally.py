"""Sums totals and counts over micro-batches and ranks, and divides them once."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from samerun.layouts import measures
from samerun.layouts.losses import Terms
from samerun.layouts.world import World


@dataclass(frozen=True)
class Totals:
    means: dict[str, Tensor]
    """`loss` and the task's metrics over the whole step, in float64 on the device."""
    count: Tensor
    """What the loss was divided by."""


class Tally:
    def __init__(self, world: World) -> None:
        self._world = world
        self._names = ["loss"]
        self.clear()

    def clear(self) -> None:
        self._rows: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
        self._measures = measures.Measures()

    def add(self, index: int, terms: Terms) -> None:
        """Take the terms of one micro-batch. Of the ranks that compute it, only one may add it."""
        row = self._rows[index] = {}
        for name, term in terms.items():
            if isinstance(term, measures.Measure):
                self._measures.add(name, term, self._world.device)
            else:
                row[name] = self._tensor(term.total), self._tensor(term.count)

    def finish_step(self, micro_batches: int) -> Totals:
        """Reduce on the device. Each micro-batch has its own row, so the sums do not depend on who ran it."""
        names, zero = self._agree_on_names(), self._tensor(0.0)
        cells = [value for row in self._rows.values() for name in names for value in row.get(name, (zero, zero))]
        table = torch.stack(cells).view(-1, len(names), 2) if cells else zero.new_zeros(0, len(names), 2)
        if len(table) < micro_batches:
            first = min(self._rows, default=0)
            table = torch.nn.functional.pad(table, (0, 0, 0, 0, first, micro_batches - first - len(table)))
        totals, counts = self._world.sum(table).unbind(2)
        totals, counts = _without_empty_means(totals, counts).sum(0), counts.sum(0)
        return Totals(dict(zip(names, (totals / counts).unbind(), strict=True)), counts[0])

    def finish_evaluation(self) -> dict[str, float]:
        """Reduce on the host, where `fsum` gives the same bits in any order."""
        cells: dict[str, list[Tensor]] = defaultdict(list)
        for row in self._rows.values():
            for name, pair in row.items():
                cells[name] += pair
        mine = {}
        for name, values in cells.items():
            totals, counts = torch.stack(values).view(-1, 2).unbind(1)
            mine[name] = _without_empty_means(totals, counts).tolist(), counts.tolist()
        everyone = self._world.hosts.gather(mine)
        means = {}
        for name in _loss_first({name for part in everyone for name in part}):
            total, count = (
                _exact_sum([value for part in everyone if name in part for value in part[name][column]])
                for column in (0, 1)
            )
            means[name] = total / count if count else math.nan
        return means | measures.compute(self._world.hosts.gather(self._measures.on_host()))

    def _agree_on_names(self) -> list[str]:
        """The names that any rank has in this step: a metric may be missing from some micro-batches."""
        mine = {name for row in self._rows.values() for name in row}
        has_new, *present = self._world.hosts.largest(
            [not mine.issubset(self._names), *(name in mine for name in self._names)]
        )
        if not has_new:
            return [name for name, is_present in zip(self._names, present, strict=True) if is_present]
        names = set().union(*self._world.hosts.gather(mine))
        self._names = _loss_first(names.union(self._names))
        return _loss_first(names)

    def _tensor(self, value: Tensor | float) -> Tensor:
        if isinstance(value, Tensor):
            return value.detach().to(self._world.device, non_blocking=True)
        return torch.full((), value, dtype=torch.float64, device=self._world.device)  # needs no copy from the host


def _loss_first(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != "loss", name))


def _without_empty_means(totals: Tensor, counts: Tensor) -> Tensor:
    # In Mean(loss * n, n) with n = 0, PyTorch's mean over nothing is NaN, and so is the total.
    return totals.masked_fill((counts == 0) & totals.isnan(), 0.0)


def _exact_sum(values: list[float]) -> float:
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
