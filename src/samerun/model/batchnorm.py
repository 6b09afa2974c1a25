"""BatchNorm over the micro-batches of all data ranks, on any device.

`nn.SyncBatchNorm` refuses the CPU, and converting to it drops what subclasses such as timm's
BatchNormAct2d add. So the modules stay, and only their call of `F.batch_norm` is replaced.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samerun.errors import InputError
from samerun.model.forwards import Forward, Forwards

BATCHNORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def batchnorms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, BATCHNORMS)]


def in_training(model: nn.Module) -> list[str]:
    """The names of the BatchNorm layers that normalise by a micro-batch's own statistics."""
    return [name for name, module in model.named_modules() if isinstance(module, BATCHNORMS) and module.training]


def synchronise(model: nn.Module, group: dist.ProcessGroup, micro_batches: int, forwards: Forwards) -> None:
    if batchnorms(model) and micro_batches % group.size():
        raise InputError(
            f"parallel.sync_batchnorm needs equally many micro-batches on every data rank, but there are "
            f"{micro_batches} for {group.size()}.\nMake batch.size / batch.micro a multiple of {group.size()}.",
            "parallel.sync_batchnorm",
        )
    for module in batchnorms(model):
        forwards.wrap(module, partial(_synchronised, module, group))


def _synchronised(module: nn.Module, group: dist.ProcessGroup, forward: Forward) -> Forward:
    def synchronised_forward(*args: Any, **kwargs: Any) -> Any:
        with _Synchronised(group) if module.training else nullcontext():
            return forward(*args, **kwargs)

    return torch.compiler.disable(synchronised_forward)


class _Synchronised(TorchFunctionMode):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm:
            return self._batch_norm(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = torch.var_mean(values, dim=[0, *range(2, values.ndim)], correction=0)
        # Summed in float64, where the mean of squares minus the squared mean loses nothing that matters.
        variance, mean, count = variance.double(), mean.double(), values.numel() // values.shape[1]
        sums = torch.stack([mean, variance + mean.square(), torch.ones_like(mean)]) * count
        first, second, total = _SumOverRanks.apply(sums, self._group)
        mean = first / total
        variance = (second / total - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
        shape = -1, *[1] * (values.ndim - 2)
        scale = (variance + eps).rsqrt() * (1.0 if weight is None else weight)
        output = (values - mean.to(values.dtype).view(shape)) * scale.to(values.dtype).view(shape)
        return (output if bias is None else output + bias.view(shape)).to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose result every rank uses, so the gradients are summed as well."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, context.group), None
