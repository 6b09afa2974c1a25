"""Follows the memory of one micro-batch through a forward and a backward pass on fake tensors."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samerun.data.batches import map_tensors
from samerun.engine.phases import StepPhase
from samerun.internals.core import TorchDispatchMode
from samerun.internals.fake_tensors import NEEDS_VALUES, GroupedProducts
from samerun.tools.plan.dry_run import DryRun


@dataclass(frozen=True)
class Activations:
    """In bytes."""

    peak: int
    """The most that a pass needs beside the gradients, when those already exist."""
    peak_with_gradients: int
    """The most that the first pass of a step needs, which makes the gradients as it frees its activations."""
    kept: int
    """What the forward keeps for the backward."""
    kept_before: dict[nn.Module, int]
    """The same, on entering each block."""


def trace(dry_run: DryRun) -> Activations | None:
    """None if the model or loss needs real values, as for a branch on one. Of several phases, the largest."""
    traces = [_trace_phase(dry_run, phase) for phase in dry_run.run.phases]
    return None if None in traces else max(filter(None, traces), key=lambda activations: activations.peak)


def _trace_phase(dry_run: DryRun, phase: StepPhase) -> Activations | None:
    dry_run.run.placed.layout.ownership.clear_gradients()
    micro, meter = dry_run.first_micro_batch(), _Meter()
    kept_before: dict[nn.Module, int] = {}
    kept = []

    def note(block: nn.Module, _args: object) -> None:
        kept_before.setdefault(block, meter.live)

    def run() -> None:
        total = dry_run.forward(micro, phase)
        kept.append(meter.live)
        total.backward()

    placed, dims = dry_run.run.placed, dry_run.run.runtime.dims
    try:
        with (
            dry_run.fakes,
            GroupedProducts(),
            placed.model.forwards.installed(),
            torch.enable_grad(),
            ExitStack() as hooks,
        ):
            if dims.tp or dims.ep:  # on first meeting an operation, DTensor tries it at its full size
                dry_run.forward(micro, phase).backward()
                placed.layout.ownership.clear_gradients()
            for block in placed.model.blocks:
                hooks.enter_context(block.register_forward_pre_hook(note))
            with meter:
                run()
                first_peak, gradients = meter.peak, meter.live
                run()
    except NEEDS_VALUES:
        return None
    return Activations(meter.peak - gradients, first_peak, kept[0], kept_before)


class _Meter(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its operations on the local parts come by next
        map_tensors(lambda tensor: self._note(tensor, is_new=False), (args, kwargs))
        result = func(*args, **kwargs or {})
        map_tensors(lambda tensor: self._note(tensor, is_new=True), result)
        return result

    def _note(self, tensor: Tensor, is_new: bool) -> Tensor:
        if (
            type(tensor).__name__ in ("Tensor", "FakeTensor")
            and (storage := tensor.untyped_storage()) not in self._seen
        ):
            self._seen.add(storage)
            if is_new:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return tensor

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)
