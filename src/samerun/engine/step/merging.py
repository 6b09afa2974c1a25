"""Makes one set of buffers out of those that several micro-batches or ranks have left, each from the same start.

A merge is made for one step, from the buffers that it starts with. `add` takes what each forward has left.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun.internals.core import is_backward

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Rows:
    """A step has a row of values for each data rank, or under `exact` for each micro-batch."""

    count: int
    group: dist.ProcessGroup | None
    is_exact: bool

    def table(self, mine: Mapping[int, Tensor]) -> Tensor:
        """All ranks' rows."""
        table = next(iter(mine.values())).new_zeros(self.count, *next(iter(mine.values())).shape)
        for index, row in mine.items():
            table[index] = row
        return self._over_ranks(table)

    def sum(self, mine: Mapping[int, Tensor]) -> Tensor:
        if self.is_exact:  # `sum` orders a column's terms by the table's width, which a pipeline changes
            return reduce(torch.add, self.table(mine))
        return self._over_ranks(next(iter(mine.values())))

    def _over_ranks(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor


class Averaged:
    """`buffers: averaged`. Integers are the first micro-batch's, which the first data rank gives to the others."""

    def __init__(self, start: Tensors, micro_batches: int) -> None:
        self.names, self._start, self._micro_batches = list(start), start, micro_batches
        self._inexact = [name for name, t in start.items() if t.is_floating_point() or t.is_complex()]
        self._flat = _flatten(start, self._inexact)
        self._changes: dict[int, Tensor] = {}
        self._integers = {name: tensor for name, tensor in start.items() if name not in self._inexact}

    def add(self, row: int, left: Tensors, is_first: bool) -> None:
        flat = _flatten(left, self._inexact)
        # Changes are summed, not values, so that what no forward touches keeps its bits, even a mask of -inf.
        change = torch.where(flat == self._flat, 0.0, flat - self._flat)
        self._changes[row] = self._changes[row] + change if row in self._changes else change
        for name, tensor in self._integers.items() if is_first else ():
            # A pipeline's rank may run a micro-batch in several parts.
            self._integers[name] = torch.where(left[name] == self._start[name], tensor, left[name])

    def result(self, rows: Rows) -> dict[str, Tensor]:
        if not self._inexact:
            return self._integers
        flat = self._flat + rows.sum(self._changes) / self._micro_batches
        return self._integers | _unflatten(flat, self._start, self._inexact)


def norm_layers(model: nn.Module, kinds: Any, held: Tensors, buffers: Sequence[str]) -> dict[str, nn.Module]:
    """The layers of these classes whose `buffers` are all held, by the prefix of those buffers' names."""
    named = {f"{name}.".lstrip("."): module for name, module in model.named_modules() if isinstance(module, kinds)}
    return {prefix: module for prefix, module in named.items() if all(prefix + key in held for key in buffers)}


class InstanceNormCalls:
    """InstanceNorm updates its running statistics as BatchNorm does, but does not count its calls."""

    def __init__(self, model: nn.Module, held: Tensors, is_off: bool) -> None:
        kinds = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
        self.layers = {} if is_off else norm_layers(model, kinds, held, ["running_mean"])
        self._calls = dict.fromkeys(self.layers.values(), 0)

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._calls:
                stack.enter_context(layer.register_forward_hook(torch.compiler.disable(self._count)))
            yield

    def take(self) -> list[int]:
        calls, self._calls = self._calls, dict.fromkeys(self._calls, 0)
        return list(calls.values())

    def _count(self, layer: nn.Module, _inputs: object, _output: object) -> None:
        self._calls[layer] += layer.training and not is_backward()  # activation checkpointing changes only copies


class RunningStatistics:
    """BatchNorm's and InstanceNorm's, as one process would have them.

    Each of its calls takes r to (1 - m) r + m s. So a row's change reaches the end times (1 - m)^k, where k is
    the number of calls in the rows after it. With no momentum r is the mean of all s, which is as linear.
    """

    BUFFERS = "running_mean", "running_var", "num_batches_tracked"

    def __init__(self, layers: Mapping[str, nn.Module], start: Tensors, uncounted: InstanceNormCalls) -> None:
        """Those of `uncounted` come last in `layers`."""
        self._layers, self._start, self._uncounted = layers, start, uncounted
        self._counters = [f"{prefix}num_batches_tracked" for prefix in layers if prefix not in uncounted.layers]
        uncounted.take()
        self._statistics = [f"{prefix}running_{kind}" for prefix in layers for kind in ("mean", "var")]
        self.names = [*self._counters, *self._statistics]
        self._flat = _flatten(start, self._statistics)
        self._counts = self._counts_in(start, [0] * len(uncounted.layers))
        self._changes: dict[int, Tensor] = {}
        self._calls: dict[int, Tensor] = {}

    def add(self, row: int, left: Tensors, is_first: bool) -> None:
        # A pipeline's rank may run a micro-batch in several parts.
        self._changes[row] = _flatten(left, self._statistics) - self._flat + self._changes.get(row, 0)
        self._calls[row] = self._counts_in(left, self._uncounted.take()) - self._counts + self._calls.get(row, 0)

    def result(self, rows: Rows) -> dict[str, Tensor]:
        calls, device = rows.table(self._calls), self._flat.device
        counts = self._counts + calls.sum(0)
        unset = [torch.nan] * len(self._counters) + [0.0] * len(self._uncounted.layers)  # InstanceNorm takes None for 0
        momenta = [
            other if layer.momentum is None else layer.momentum
            for layer, other in zip(self._layers.values(), unset, strict=True)
        ]
        kept = 1 - torch.tensor(momenta, dtype=torch.float64).to(device, non_blocking=True)
        # As a product, since `pow` rounds the last few values of a tensor otherwise than the rest.
        later = torch.cat([(kept**calls)[1:], torch.ones_like(calls[:1])]).flip(0).cumprod(0).flip(0)
        weights = torch.where(kept.isnan(), (self._counts + calls) / counts.clamp(min=1), later)
        layers = _owners(tuple(2 * self._start[name].numel() for name in self._statistics[::2]), device)
        changes = {row: change * weights[row].index_select(0, layers) for row, change in self._changes.items()}
        flat = self._flat + rows.sum(changes)
        counted = _unflatten(counts[: len(self._counters)], self._start, self._counters) if self._counters else {}
        return _unflatten(flat, self._start, self._statistics) | counted

    def _counts_in(self, tensors: Tensors, others: list[int]) -> Tensor:
        if not others:
            return _flatten(tensors, self._counters)
        parts = _flatten(tensors, self._counters), torch.tensor(others, dtype=torch.float64)
        return torch.cat([part.to(self._flat.device, non_blocking=True) for part in parts])


@lru_cache(maxsize=4)
def _owners(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """For each value of a flat tensor, the number of its part."""
    return torch.repeat_interleave(torch.tensor(sizes)).to(device)


def _flatten(tensors: Tensors, names: Sequence[str]) -> Tensor:
    parts = [_as_real(tensors[name].detach()).reshape(-1) for name in names]
    return torch.cat(parts).double() if parts else torch.zeros(0)


def _unflatten(flat: Tensor, like: Tensors, names: Sequence[str]) -> dict[str, Tensor]:
    reals = [_as_real(like[name]) for name in names]
    parts = (part.view(real.shape) for part, real in zip(flat.split([r.numel() for r in reals]), reals, strict=True))
    return {
        name: torch.view_as_complex(part.clone()) if like[name].is_complex() else part
        for name, part in zip(names, parts, strict=True)
    }


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
