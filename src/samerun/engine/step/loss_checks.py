"""Refuses code that a loss has kept from a hand-written loop, where it would silently change the result."""

import cProfile
import gc
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Real
from typing import Any

from torch import Tensor

from samerun.engine.step.losses import values_of
from samerun.errors import InputError, listing
from samerun.internals.core import version_of
from samerun.task import Loss

_SCORING_PACKAGES = "sklearn.metrics", "scipy.stats", "torchmetrics.functional.classification"
_NO_MEAN = re.compile(
    r"(?!_)\w*?(f1|fbeta|precision|recall|specificity|auc|auroc|corrcoef|kappa|jaccard|balanced_accuracy|r2_score"
    r"|root_mean|median_absolute|classification_report|pearsonr|spearmanr|kendalltau)"
)
"""The functions of those packages whose value on a dataset does not follow from their values on its parts."""
_REMEDY = (
    'Return it with its inputs, as in {"loss": loss, "f1": (metric, output, target)}, and evaluation computes it over '
    "every sample once."
)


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
        updated = [metric for metric, count in before if _updates_of(metric) != count]
        # One such as SSIM may be a part of the loss, which is then checked as any other is.
        if updated and (_logs_scalars(result) or not all(metric.is_differentiable for metric in updated)):
            raise InputError(
                f"The loss calls or updates {listing(sorted({type(metric).__name__ for metric in updated}))} "
                "itself, so that score would depend on the micro-batch's size or on the layout.\n"
                f"{_REMEDY} For a value that the loss needs, use torchmetrics.functional."
            )
        return result


def call_refusing_scores(loss: Callable[[], Loss]) -> Loss:
    """Refuses a loss that logs a score such as scikit-learn's F1, which would be averaged over micro-batches.

    The result is a number like any other, so a profiler finds out which functions were called.
    """
    if not any(package in sys.modules for package in _SCORING_PACKAGES) or sys.getprofile():
        return loss()
    profile = cProfile.Profile(subcalls=False, builtins=False)
    with ExitStack() as stack:
        with suppress(ValueError):  # another profiler is running
            stack.enter_context(profile)
        result = loss()
    folders = [f"/{package.replace('.', '/')}/" for package in _SCORING_PACKAGES]
    called = [entry.code for entry in profile.getstats() if not isinstance(entry.code, str)]
    scores = {c.co_name for c in called if _NO_MEAN.match(c.co_name) and any(f in c.co_filename for f in folders)}
    if scores and _logs_scalars(result):
        raise InputError(
            f"The loss calls {min(scores, key=len)} itself, so the logged score would be a mean over micro-batches, "
            f"and not that of val_data.\n{_REMEDY} For a score of each sample, return it and every other logged "
            "scalar as samerun.Mean(total, count)."
        )
    return result


def _logs_scalars(result: Loss) -> bool:
    return any(name != "loss" and isinstance(value, Tensor | Real) for name, value in values_of(result).items())


def _updates_of(metric: Any) -> int:
    return getattr(metric, "update_count", 0)
