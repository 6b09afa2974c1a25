"""The private names of PyTorch that a plan needs. tests/plan fails if one of them changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samerun.internals.core import TorchDispatchMode, holds_values
from samerun.internals.releases import naming_missing_names

with naming_missing_names():
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
        FakeTensorMode,
        UnsupportedOperatorException,
    )
    from torch.testing._internal.distributed.fake_pg import FakeStore

NEEDS_VALUES = DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException

__all__ = ["NEEDS_VALUES", "FakeStore", "FakeTensorMode", "GroupedProducts", "building_on_fakes"]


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
