"""PyTorch's private names that counting a loss relies on. tests/layouts/test_counting.py fails if one changes."""

from functools import cache
from typing import Any

import torch

loss_functions: Any = torch._C._nn
"""Where `cross_entropy` and `nll_loss` look up their C functions at each call."""
without_subclasses: Any = torch._C.DisableTorchFunctionSubclass


def may_break_graph() -> bool:
    """Whether the compiler is tracing code that need not be one graph."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and not tracer.one_graph


@cache
def keep_from_compiler(subclass: Any) -> None:
    """Operators on tensors of this subclass are run as they are."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)
    subclass.__torch_function__ = classmethod(torch.compiler.disable(subclass.__torch_function__.__func__))
