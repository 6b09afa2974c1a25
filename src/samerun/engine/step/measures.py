"""Metrics that are no means, such as F1 and AUROC, through torchmetrics.

A loss gives one as `name: (metric, *inputs)`. Each rank updates a copy of the metric with its own
micro-batches of an evaluation, and the copies' states are merged before the metric is computed once.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from samerun.data.batches import map_tensors
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError

States = list[dict[str, Any]]
"""The states of a metric's parts. Ranks exchange these, as a class that a function defines cannot be pickled."""


@dataclass(frozen=True)
class Measure:
    metric: Any
    inputs: tuple[Any, ...]

    @classmethod
    def parse(cls, value: object) -> "Measure | None":
        torchmetrics = sys.modules.get("torchmetrics")  # whoever has made a metric has imported it
        kinds = (torchmetrics.Metric, torchmetrics.MetricCollection) if torchmetrics else ()
        if isinstance(value, tuple) and value and isinstance(value[0], kinds):
            return cls(value[0], value[1:])
        return None


class Measures:
    def __init__(self) -> None:
        self._metrics: dict[str, Any] = {}

    def add(self, name: str, measure: Measure, device: torch.device) -> None:
        if name not in self._metrics:
            metric = self._metrics[name] = copy.deepcopy(measure.metric).to(device)
            metric.reset()
            if hasattr(metric, "compute_groups"):  # in which only a group's first metric would have states
                metric._enable_compute_groups = metric._groups_checked = False
            for part in _parts(metric):  # some ranks hold no micro-batch, so torchmetrics must not wait for them
                part.sync_on_compute = part._to_sync = False
        self._metrics[name].update(*map_tensors(_widened, measure.inputs))

    def compute(self, ranks: CpuGroup) -> dict[str, float]:
        """All ranks call it. The first that has a metric computes it."""
        mine = {name: [part.metric_state for part in _parts(m.cpu())] for name, m in self._metrics.items()}
        everyone = ranks.gather(mine)
        if not any(everyone):
            return {}
        values = ranks.on_each(partial(self._compute_own, everyone, ranks.rank))
        return dict(sorted(item for own in values for item in own.items()))

    def _compute_own(self, everyone: list[dict[str, States]], rank: int) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, metric in self._metrics.items():
            if not any(name in states for states in everyone[:rank]):
                for states in [states[name] for states in everyone[rank + 1 :] if name in states]:
                    _merge(metric, states)
                result = metric.compute()
                if isinstance(result, torch.Tensor) and result.numel() != 1:
                    raise InputError(f"The metric {name} must compute one number. Choose an average, such as 'macro'.")
                values.update(_entries(name, result))
        return values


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
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _entries(f"{name}/{key}", value)
    elif isinstance(result, list | tuple) or (isinstance(result, torch.Tensor) and result.numel() != 1):
        for index, value in enumerate(result):
            yield from _entries(f"{name}/{index}", value)
    else:
        yield name, float(result)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.detach()
