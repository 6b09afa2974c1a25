"""The types that a run stores, computes and sums in, worked out once from the settings and the layout."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samerun.config.layout import ParallelDims
from samerun.config.parallel import Parallel
from samerun.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


_CAST_ONLY = "_samerun_cast_only"


def declare_cast_only(module: nn.Module, names: Collection[str]) -> None:
    """Declare that under autocast these weights are only ever read to be cast to 16 bits.

    fsdp then gathers them in 16 bits. Only code that knows the surrounding block can declare this.
    """
    setattr(module, _CAST_ONLY, frozenset(names))


def declare_linear_layers_cast_only(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            declare_cast_only(module, ["weight"])


def is_cast_only(module: nn.Module, name: str) -> bool:
    return name in getattr(module, _CAST_ONLY, ())


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    """What the setting `precision` names."""
    param_dtype: torch.dtype | None = None
    """What fsdp gathers and computes in, in place of autocast. None on every other layout."""
    reduce_dtype: torch.dtype | None = None
    caches_casts: bool = True
    """Autocast's cache. With it, several uses of a weight sum their gradients in 16 bits, unless a layout separates
    the uses. So `exact` turns it off."""

    @classmethod
    def of(cls, name: str, parallel: Parallel, dims: ParallelDims, is_exact: bool = False) -> "Precision":
        if not (dims.fsdp and (parallel.param_dtype or parallel.reduce_dtype)):
            return cls(DTYPES[name], caches_casts=not is_exact)
        if name == "fp64":
            setting = "parallel.param_dtype" if parallel.param_dtype else "parallel.reduce_dtype"
            raise InputError(f"{setting} would undo precision: fp64. Remove one.", setting)
        # Sums of gradients stay in fp32 unless the user says otherwise.
        return cls(DTYPES[name], DTYPES.get(parallel.param_dtype or ""), DTYPES[parallel.reduce_dtype or "fp32"])

    @property
    def is_mixed(self) -> bool:
        return self.dtype.itemsize == 2

    @property
    def autocasts(self) -> bool:
        return self.is_mixed and not self.param_dtype

    @property
    def scales_loss(self) -> bool:
        return (self.param_dtype or self.dtype) == torch.float16

    @property
    def input_dtype(self) -> torch.dtype | None:
        """What a batch's floating tensors are cast to, if anything."""
        return self.dtype if self.dtype == torch.float64 else None

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not self.autocasts:
            return nullcontext()
        return torch.autocast(device.type, self.dtype, cache_enabled=None if self.caches_casts else False)
