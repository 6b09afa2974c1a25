"""Steps PyTorch's fused Adam or AdamW with the same kernel and state as its `step`, but less work on the host.

`step` looks up every parameter's state, sorts the tensors by type, and changes each step count twice. For a
small model that takes longer than the kernel.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from samerun.device import scalars
from samerun.internals.core import fused_adam, has_step_hooks, is_profiling


@dataclass(frozen=True)
class _Group:
    options: dict[str, Any]
    states: list[list[Tensor]]
    """In the kernel's order: first and second moments, AMSGrad's maxima, and step counts."""


class FusedAdam:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self._name_in_traces = f"Optimizer.step#{type(optimizer).__name__}.step"
        self._groups: list[_Group] = []
        self._step_counts = torch.empty(0)

    @classmethod
    def of(cls, optimizer: Optimizer) -> "FusedAdam | None":
        groups = optimizer.param_groups
        kinds = {(tensor.device, tensor.dtype) for group in groups for tensor in group["params"]}
        is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(g["fused"] for g in groups)
        return cls(optimizer) if is_fused_adam and len(kinds) == 1 else None

    def step(self, grad_scale: Tensor | None, found_inf: Tensor) -> bool:
        """Returns whether it has stepped. It has not if a hook awaits `step`, or a gradient or state is missing."""
        if has_step_hooks() or not (self._groups or self._take_up_state()):
            return False
        gradients = [[tensor.grad for tensor in group.options["params"]] for group in self._groups]
        if [None for group in gradients for gradient in group if gradient is None]:
            return False
        with record_function(self._name_in_traces) if is_profiling() else nullcontext():
            self._step_counts.add_(1)
            for group, own in zip(self._groups, gradients, strict=True):
                fused_adam(group.options, own, group.states, grad_scale, found_inf)
            if not scalars.are_plain(found_inf.device) or found_inf.item():
                self._step_counts.sub_(found_inf)
        return True

    def _take_up_state(self) -> bool:
        """Once for all steps, as a checkpoint is loaded only before the first."""
        state = self._optimizer.state
        if not all(state.get(tensor) for tensor in self._parameters):
            return False
        self._step_counts = torch.stack([state[tensor]["step"] for tensor in self._parameters])
        for tensor, count in zip(self._parameters, self._step_counts, strict=True):
            state[tensor]["step"] = count
        for options in self._optimizer.param_groups:
            if own := [state[tensor] for tensor in options["params"]]:
                keys = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"
                self._groups.append(_Group(options, [[entry[key] for entry in own if key in entry] for key in keys]))
        return True
