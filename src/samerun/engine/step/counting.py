"""Finds out what a scalar loss is a mean over, by watching PyTorch's own cross-entropy and NLL.

For the length of a forward, their two C functions are replaced by ones that note the count. The scalar that they give
is followed through sums and scalings, so only operators on that scalar come through Python. A value such as
`0.5 * cross_entropy + penalty` thus falls into addends, each with a count of its own.
"""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samerun.device import scalars
from samerun.internals.core import (
    is_transformed,
    keep_from_compiler,
    loss_functions,
    may_break_graph,
    without_subclasses,
)

SAMPLES = "samples"
"""The key of an addend that no cross-entropy has counted."""
BOXES = "boxes"
"""The key of a detection loss's addends, which are divided by the number of boxes, or by 1 if there is none."""
SUM = "sum"
"""The key of an addend that is not divided. Its count is its micro-batch's fraction of a batch."""

_NAMES = "cross_entropy_loss", "nll_loss_nd"
_ORIGINALS = [getattr(loss_functions, name) for name in _NAMES]
_MEAN = 1
"""PyTorch's number for that reduction."""
_MOST_LISTED_TARGETS = 512


class Addend(NamedTuple):
    key: str
    """Names the call that has counted it, alike in all micro-batches and on all ranks."""
    divisor: Tensor | float | None
    """Its count, or None for the number of samples."""
    value: Callable[[], Any]
    """Computed only if it is needed."""


class CountWatcher:
    """A context manager for a forward. Use `addends` inside it."""

    def __init__(self) -> None:
        self.sample_loops: dict[str, bool] = {}
        """For each line that calls a cross-entropy, whether it does so once for each sample."""
        self.has_assumed_loop = False
        """Whether any line has been taken for such a loop, even if another size has since shown that it is none."""
        self._calls: Counter[str] = Counter()
        self._followed: list[Tensor] = []
        self._replacements = [partial(self._call, original) for original in _ORIGINALS]

    def __enter__(self) -> None:
        self._outer = loss_functions.cross_entropy_loss, loss_functions.nll_loss_nd
        loss_functions.cross_entropy_loss, loss_functions.nll_loss_nd = self._replacements

    def __exit__(self, *_: object) -> None:
        loss_functions.cross_entropy_loss, loss_functions.nll_loss_nd = self._outer
        if self._followed or self._calls:
            self.release()

    def release(self) -> None:
        """Make plain tensors of all that were followed."""
        for tensor in self._followed:
            tensor.__class__ = Tensor
            vars(tensor).clear()
        self._followed.clear()
        self._calls.clear()

    def note_size(self, samples: int) -> None:
        """A loop over the samples is a mean over them, and one over heads is not. Only the size tells them apart."""
        for line, calls in self._calls.items():
            if calls != samples:
                self.sample_loops[line] = False
            elif samples > 1:
                self.has_assumed_loop |= self.sample_loops.setdefault(line, True)

    def addends(self, value: object) -> list[Addend] | None:
        if not isinstance(value, (_Followed, _FollowedNumber)):
            return None
        return [
            Addend(SAMPLES, None, addend.value) if self.sample_loops.get(addend.key.partition("#")[0]) else addend
            for addend in value.addends
        ]

    def follow(self, tensor: Any, addends: list[Addend] | None = None) -> Tensor:
        """Without `addends`, it is one by itself."""
        if type(tensor) is Tensor:
            tensor.__class__ = _Followed
            self._followed.append(tensor)
        tensor.watcher, tensor.is_own_addend = self, addends is None
        tensor.addends = addends or [Addend(SAMPLES, None, lambda: tensor)]
        return tensor

    def _stay_uncompiled(self) -> None:
        """Not before it is needed, as it slows each call."""
        self._replacements = [torch.compiler.disable(partial(self._call, original)) for original in _ORIGINALS]
        loss_functions.cross_entropy_loss, loss_functions.nll_loss_nd = self._replacements
        keep_from_compiler(_Followed)

    def _call(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) < 5 or args[3] != _MEAN or is_transformed():
            return original(*args, **kwargs)
        scores, target, weight, _, ignored, *rest = args
        if type(scores) not in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling():
            if may_break_graph():  # which the compiler does at this error
                self._stay_uncompiled()
                raise NotImplementedError("samerun counts this loss outside the graph")
            return original(*args)
        count = count_of(target, weight, ignored)
        if weight is not None and not target.is_floating_point():
            # If all its classes weigh nothing, the gradient would be 0 / 0.
            target = torch.where(torch.as_tensor(count != 0), target, torch.full_like(target, ignored))
        value = original(scores, target, weight, _MEAN, ignored, *rest)
        if type(value) is not Tensor:
            return value
        # A mean over nothing is NaN, which would spread to whatever it is added to or scaled by.
        if isinstance(count, Tensor):
            value.data.masked_fill_(count == 0, 0.0)
        elif not count:
            value.data.zero_()
        line = _calling_line()
        self._calls[line] += 1
        followed: Any = self.follow(value)
        followed.addends = [Addend(f"{line}#{self._calls[line]}", count, lambda: value)]
        return value


def count_of(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor | float:
    """What PyTorch divides the sum of a cross-entropy or NLL by."""
    if target.is_floating_point():  # class probabilities
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    # A number is cheaper than a tensor in the sums that follow, and for a few targets a list is quickest.
    is_on_host = weight is None and scalars.are_plain(target.device) and type(target) is Tensor
    if is_on_host and target.ndim == 1 and len(target) <= _MOST_LISTED_TARGETS:
        return len(labels := target.tolist()) - labels.count(ignored)
    counts = target != ignored
    if is_on_host and type(counts) is Tensor:
        return int(np.count_nonzero(counts.numpy()))
    return counts.sum() if weight is None else (weight.detach()[target * counts] * counts).sum()


def total_of_addend(key: str, value: Any, count: Any) -> Any:
    return value if key == SUM else value * divisor_of(key, count)


def divisor_of(key: str, count: Any) -> Any:
    """What a total with this count is divided by."""
    if key != BOXES:
        return count
    return count.clamp(min=1.0) if isinstance(count, Tensor) else max(count, 1.0)


def _calling_line() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "samerun.engine.step.")):
        frame = frame.f_back
    return f"{frame.f_code.co_qualname}:{frame.f_lineno - frame.f_code.co_firstlineno}"


class _FollowedNumber(float):
    addends: list[Addend]

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class _Followed(Tensor):
    """A scalar that is the sum of its addends, or a stack of such."""

    watcher: CountWatcher
    addends: list[Addend]
    is_own_addend: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with without_subclasses():
            operands = args[0] if name == "stack" else args
            first = next((operand for operand in operands if isinstance(operand, cls)), None)
            addends = _addends_after(name.strip("_"), operands, kwargs) if first is not None else None
            result = func(*args, **kwargs)
            if first is None:
                return result
            if addends and type(result) is float:
                result = _FollowedNumber(result)
                result.addends = addends
            elif addends and type(result) in (Tensor, cls):
                first.watcher.follow(result, addends)
            elif result is first and name.endswith("_") and name != "requires_grad_":  # changed in place
                first.watcher.follow(result)
            return result


def _addends_after(name: str, operands: Sequence[Any], options: dict[str, Any]) -> list[Addend] | None:
    """None unless the operator is linear in what is followed."""
    first = operands[0]
    if name == "stack":
        return [addend for operand in operands for addend in _addends_of(operand)] if first.numel() == 1 else None
    if name in _KEEPING_VALUE and isinstance(first, _Followed) and (first.numel() == 1 or name == "sum"):
        return _addends_of(first)
    if name == "mean":
        return _mapped(first, operator.truediv, first.numel())
    if options or not all(type(o) in (int, float) or (isinstance(o, Tensor) and o.numel() == 1) for o in operands):
        return None
    if name in ("detach", "neg"):
        return _mapped(first, operator.mul, -1) if name == "neg" else _mapped(first, _detached, None)
    if len(operands) != 2:
        return None
    left, right = reversed(operands) if name == "rsub" else operands
    if name in ("add", "iadd", "radd", "sub", "isub", "rsub"):
        addends = _addends_of(left) + _mapped(right, operator.mul, 1 if "add" in name else -1)
        counted = next(addend for addend in addends if addend.key)
        # A number is the same mean over anything.
        return [addend if addend.key else counted._replace(value=addend.value) for addend in addends]
    if name in ("mul", "imul", "rmul") and (_is_counted(right) or not isinstance(left, _Followed)):
        left, right = right, left
    if name in _SCALING and isinstance(left, _Followed) and not _is_counted(right):
        return _mapped(left, _SCALING[name], right.clone() if isinstance(right, Tensor) else right)
    return None


_KEEPING_VALUE = {"clone", "contiguous", "cpu", "double", "float", "item", "reshape", "squeeze", "sum", "to", "view"}
_SCALING = dict.fromkeys(("mul", "imul", "rmul"), operator.mul) | dict.fromkeys(
    ("div", "idiv", "truediv", "itruediv"), operator.truediv
)


def _is_counted(value: object) -> bool:
    return isinstance(value, _Followed) and any(addend.key != SAMPLES for addend in value.addends)


def _addends_of(value: Any) -> list[Addend]:
    """They hold copies, as `loss += penalty` changes a tensor in place."""
    if not isinstance(value, Tensor):
        return [Addend("", None, lambda: value)] if value else []
    if isinstance(value, _Followed) and not value.is_own_addend:
        return value.addends
    copy = value.clone()
    addend = value.addends[0] if isinstance(value, _Followed) else Addend(SAMPLES, None, lambda: copy)
    return [addend._replace(value=lambda: copy)]


def _mapped(value: Any, function: Callable[[Any, Any], Any], operand: Any) -> list[Addend]:
    return [
        Addend(key, count, partial(lambda inner: function(inner(), operand), inner))
        for key, count, inner in _addends_of(value)
    ]


def _detached(value: Any, _: None) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
