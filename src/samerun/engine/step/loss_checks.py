"""Refuses code that a loss has kept from a hand-written loop, where it would silently change the result."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from samerun.engine.step.losses import values_of
from samerun.errors import InputError, listing
from samerun.internals.core import version_of
from samerun.task import Loss


@contextmanager
def sparing_gradients(parameters: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    """Around a forward, when the parameters hold the sums of the earlier micro-batches."""
    before = [(name, p, p.grad, p.grad is not None and version_of(p.grad)) for name, p in parameters]
    yield
    if changed := {
        name: None
        for name, parameter, grad, version in before
        if parameter.grad is not grad or (grad is not None and version_of(grad) != version)
    }:
        raise InputError(
            f"The loss changes the gradient of {listing(changed, 3)}, in which the step's micro-batches are summed.\n"
            "Leave out zero_grad and backward. For a gradient that the loss needs, call torch.autograd.grad."
        )


class MetricWatcher:
    """Refuses a loss that updates a torchmetrics metric, which would see one rank's micro-batches, one at a time."""

    def __init__(self) -> None:
        self._metrics: list[weakref.ref[Any]] | None = None

    def call(self, loss: Callable[[Any, Any], Loss], first: Any, second: Any) -> Loss:
        if self._metrics is None:
            if not (torchmetrics := sys.modules["torchmetrics"]):  # None where its import is blocked
                return loss(first, second)
            self._metrics = [weakref.ref(o) for o in gc.get_objects() if issubclass(type(o), torchmetrics.Metric)]
        before = [(metric, _updates_of(metric)) for own in self._metrics if (metric := own()) is not None]
        result = loss(first, second)
        if updated := [metric for metric, count in before if _updates_of(metric) != count]:
            # One such as SSIM may be a part of the loss, which is then checked as any other is.
            logs_scalars = any(n != "loss" and isinstance(v, Tensor | float) for n, v in values_of(result).items())
            if logs_scalars or not all(metric.is_differentiable for metric in updated):
                raise InputError(
                    f"The loss calls or updates {listing(sorted({type(metric).__name__ for metric in updated}))} "
                    "itself, so that score would depend on the micro-batch's size or on the layout.\n"
                    'Return it with its inputs, as in {"loss": loss, "f1": (metric, output, target)}, and '
                    "evaluation computes it over every sample once. For a value that the loss needs, use "
                    "torchmetrics.functional."
                )
        return result


def _updates_of(metric: Any) -> int:
    return getattr(metric, "update_count", 0)
