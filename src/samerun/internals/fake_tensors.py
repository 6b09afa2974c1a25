"""The private names of PyTorch that `plan` needs to run a model without memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samerun.internals.core import TorchDispatchMode, holds_values
from samerun.internals.releases import naming_missing_names

with naming_missing_names():
    from torch._subclasses import fake_tensor
    from torch.testing._internal.distributed import fake_pg

    FakeTensorMode = fake_tensor.FakeTensorMode
    """Its tensors take no memory. Unlike meta tensors they have a device, so they get autocast and its kernels."""
    FakeStore = fake_pg.FakeStore
    """For the backend `fake`, which importing its module registers. With it, one process stands for any rank."""
    NEEDS_VALUES = (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
    )
    """What is raised when code needs the values of a fake tensor."""


@contextmanager
def building_on_fakes() -> Iterator[None]:
    """Gets around two things that constructors do, and that fail on fake parameters.

    `Module.to` swaps a parameter for its converted copy, which the fake mode's references to it forbid. And
    `trunc_normal_`, which most vision models start from, draws again until it has seen that all values are in range.
    """
    utils: Any = torch.utils
    init: Any = torch.nn.init
    swap, truncated = utils.swap_tensors, init._no_grad_trunc_normal_
    utils.swap_tensors = lambda tensor, converted: setattr(tensor, "data", converted)
    init._no_grad_trunc_normal_ = lambda t, *args, **kwargs: truncated(t, *args, **kwargs) if holds_values(t) else t
    try:
        yield
    finally:
        utils.swap_tensors, init._no_grad_trunc_normal_ = swap, truncated


class GroupedProducts(TorchDispatchMode):
    """MoE layers run `grouped_mm`, whose kernel for fake tensors refuses fp32, though the real ones take it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._grouped_mm.default:
            return func(*args, **kwargs or {})
        left, right, *offsets = args
        # Two matrices are cut along their inner dimension, and give a product for each group.
        groups = (len(offsets[0]),) if left.ndim == right.ndim == 2 else left.shape[:1] * (left.ndim == right.ndim)
        return left.new_empty(*groups, left.shape[-2], right.shape[-1])
