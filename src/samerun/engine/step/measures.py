"""Metrics that are no means, such as F1 and AUROC. A loss gives one as `name: (metric, *inputs)`.

Each rank collects what its own micro-batches of an evaluation give: the states of a torchmetrics metric, or the inputs
of a function. The first rank that has the metric gets all of that, and computes it once. The metric itself is never
sent, as a lambda or a class that a function defines cannot be pickled.
"""

import copy
import inspect
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from samerun.data.batches import map_tensors
from samerun.distributed.cpu_group import CpuGroup
from samerun.engine.step.joining import joined
from samerun.errors import InputError, is_out_of_memory
from samerun.tensors.shards import whole_of

States = list[dict[str, Any]]
"""The states of a torchmetrics metric's parts."""
Inputs = dict[int, tuple[int, tuple[Any, ...]]]
"""By each micro-batch's index: its size, and what it gave to a function."""


class NotComputed(InputError):
    """A metric has taken its inputs, but gave no number. On more samples it might."""


@dataclass(frozen=True)
class Measure:
    metric: Any
    inputs: tuple[Any, ...]
    samples: int

    @classmethod
    def of(cls, value: tuple[Any, ...], samples: int) -> "Measure":
        """All ranks that run the micro-batch call it, as they hold the parts of a DTensor."""
        return cls(value[0], map_tensors(_plain, value[1:]), samples)


def is_measure(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and callable(value[0])


class Measures:
    def __init__(self, is_dry_run: bool = False) -> None:
        """A dry run shows no warnings, as they would be about its few samples or the untrained model."""
        self._is_dry_run = is_dry_run
        self._collectors: dict[str, _Torchmetric | _Function] = {}
        self._error: InputError | None = None

    def add(self, name: str, index: int, measure: Measure, device: torch.device) -> None:
        if self._error:
            return
        try:
            with self._running(name, InputError):
                if name not in self._collectors:
                    self._collectors[name] = self._collector_for(name, measure.metric, device)
                self._collectors[name].add(index, measure)
        except InputError as error:
            self._error = error  # for `compute`, where all ranks can raise it together

    def compute(self, ranks: CpuGroup) -> dict[str, float]:
        """All ranks call it."""
        names = ranks.on_each(self._names)
        owners = {name: rank for rank, own in reversed([*enumerate(names)]) for name in own}
        if not owners:
            return {}
        collected: dict[str, list[Any]] = {}
        for name, owner in sorted(owners.items()):
            mine = self._collectors[name].collected() if name in self._collectors else None
            if everyone := ranks.gather_to(owner, None if ranks.rank == owner else mine):
                collected[name] = [other for other in everyone if other is not None]
        values = ranks.on_each(partial(self._compute_own, collected))
        return dict(sorted(item for own in values for item in own.items()))

    def _collector_for(self, name: str, metric: Any, device: torch.device) -> "_Torchmetric | _Function":
        torchmetrics = sys.modules.get("torchmetrics")  # whoever has made such a metric has imported it
        if torchmetrics and isinstance(metric, torchmetrics.Metric | torchmetrics.MetricCollection):
            return _Torchmetric(name, metric, device)
        is_object = not (inspect.isroutine(metric) or isinstance(metric, partial))
        if self._is_dry_run and is_object:  # which may keep something of each call
            with suppress(Exception):
                metric = copy.deepcopy(metric)
        return _Function(name, metric)

    def _names(self) -> list[str]:
        if self._error:
            raise self._error
        return [*self._collectors]

    def _compute_own(self, collected: Mapping[str, Sequence[Any]]) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, others in collected.items():
            with self._running(name, NotComputed):
                values.update(_entries(name, self._collectors.pop(name).compute(others)))
        return values

    @contextmanager
    def _running(self, name: str, kind: type[InputError]) -> Iterator[None]:
        """Around a metric's own code. Only samerun's errors reach all ranks, so its error becomes one."""
        with ExitStack() as stack:
            if self._is_dry_run:
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            try:
                yield
            except Exception as error:
                if isinstance(error, InputError) or is_out_of_memory(error):
                    raise
                place = traceback.extract_tb(error.__traceback__)[-1]
                raise kind(
                    f"The metric {name} failed with {type(error).__name__}: {error}\n"
                    f"That was raised in {place.name}, at {place.filename}:{place.lineno}."
                ) from error


class _Torchmetric:
    """A copy of the user's metric."""

    def __init__(self, name: str, metric: Any, device: torch.device) -> None:
        self._name, self._metric = name, copy.deepcopy(metric).to(device)
        self._metric.reset()
        if hasattr(metric, "compute_groups"):  # in which only a group's first metric would have states
            self._metric._enable_compute_groups = self._metric._groups_checked = False
        for part in _parts(self._metric):  # some ranks hold no micro-batch, so torchmetrics must not wait for them
            part.sync_on_compute = part._to_sync = False

    def add(self, _index: int, measure: Measure) -> None:
        self._metric.update(*measure.inputs)

    def collected(self) -> States:
        return [part.metric_state for part in _parts(self._metric.cpu())]

    def compute(self, others: Sequence[States]) -> Any:
        for states in others:
            _merge(self._metric, states)
        result = self._metric.compute()
        if isinstance(result, torch.Tensor) and result.numel() != 1:
            raise InputError(f"The metric {self._name} must compute one number. Choose an average, such as 'macro'.")
        return result


class _Function:
    def __init__(self, name: str, function: Any) -> None:
        self._name, self._function = name, function
        self._inputs: Inputs = {}

    def add(self, index: int, measure: Measure) -> None:
        # Copies, as a view would keep all the logits alive, and the function may change what it gets.
        self._inputs[index] = measure.samples, map_tensors(lambda tensor: tensor.to("cpu", copy=True), measure.inputs)

    def collected(self) -> Inputs:
        return self._inputs

    def compute(self, others: Sequence[Inputs]) -> Any:
        for inputs in others:
            self._inputs |= inputs
        sizes, rows = zip(*(self._inputs[index] for index in sorted(self._inputs)), strict=True)
        result = self._function(*(joined(self._name, parts, sizes) for parts in zip(*rows, strict=True)))
        if isinstance(result, torch.Tensor | np.ndarray) and (count := len(result.reshape(-1))) != 1:
            raise NotComputed(
                f"The metric {self._name} gave {count:,} values, but must give one number or a dict of numbers. "
                "Choose an average, such as 'macro'."
            )
        return result


def _parts(metric: Any) -> list[Any]:
    return [part for part in metric.modules() if isinstance(part, sys.modules["torchmetrics"].Metric)]


def _merge(metric: Any, others: States) -> None:
    """As torchmetrics does when it synchronises, which `merge_state` does not do for every metric."""
    for part, other in zip(_parts(metric), others, strict=True):
        for state, reduce in part._reductions.items():
            mine, theirs = getattr(part, state), other[state]
            if isinstance(mine, list):
                setattr(part, state, mine + theirs)
            elif reduce is None:  # the metric's `compute` combines the ranks' rows itself
                rows = mine if mine.ndim > theirs.ndim else mine.unsqueeze(0)
                setattr(part, state, torch.cat([rows, theirs.unsqueeze(0)]))
            else:
                setattr(part, state, reduce(torch.stack([mine, theirs])))


def _entries(name: str, result: Any) -> Iterator[tuple[str, float]]:
    if isinstance(result, torch.Tensor | np.ndarray | np.generic):
        result = result.item() if len(result.reshape(-1)) == 1 else result.tolist()
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _entries(f"{name}/{key}", value)
    elif isinstance(result, list | tuple):
        for index, value in enumerate(result):
            if value is not None:  # as is the support from scikit-learn's precision_recall_fscore_support
                yield from _entries(f"{name}/{index}", value)
    elif isinstance(result, Real):
        yield name, float(result)
    else:
        given = "None" if result is None else f"a {type(result).__name__}"
        raise NotComputed(f"The metric {name} gave {given}, but must give a number or a dict of numbers.")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy has no bf16, and 16 bits are too few to sum in."""
    tensor = whole_of(tensor.detach())
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
