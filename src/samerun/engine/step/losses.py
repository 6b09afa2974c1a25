"""Whatever a loss returns, as totals and counts."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from samerun.data.batches import BatchSizes, MicroBatch
from samerun.device import scalars
from samerun.device.compiling import compiled_with_run
from samerun.engine.step.counting import BOXES, SAMPLES, Addend, count_of, divisor_of, total_of_addend
from samerun.engine.step.measures import Measure, is_measure
from samerun.errors import InputError, listing
from samerun.task import Loss, Mean

Terms = dict[str, Any]
"""`loss` and the task's metrics, each as a `Mean` or, in evaluation, a `Measure`."""

_LEAST_FUSED_LOGITS = 2**20
"""Fewer are not worth compiling the criterion for."""
_RESERVED = frozenset(
    [
        "step",
        "samples",
        "lr",
        "lr_min",
        "weight_decay",
        "weight_decay_min",
        "beta2",
        "grad_norm",
        "skipped",
        "loss_scale",
    ]
)

Scales = dict[str, float]
"""For a loss with several counts: what the total of each of its parts is multiplied by, in one step."""


@dataclass(frozen=True)
class Counted(Mean):
    """A scalar that a cross-entropy has counted. It is the sum of its parts, each divided by its own count."""

    parts: Mapping[str, Mean]


class LazyTotal:
    """A scalar loss on the host with its one count. It stands for a `Counted`, but multiplies only on demand.

    For a small model, the product in float64 and its backward pass are a noticeable part of a step.
    """

    def __init__(self, value: Tensor, count: float, key: str) -> None:
        self.value, self.count, self.key = value, count, key

    @property
    def total(self) -> Tensor:
        return self.value.double() * self.count

    @property
    def parts(self) -> Mapping[str, Mean]:
        return {self.key: Mean(self.total, self.count)}

    def backward(self) -> None:
        """Gives the gradients of `total.backward()`, to the bit."""
        self.value.backward(torch.scalar_tensor(self.count, dtype=self.value.dtype, device="cpu"))


def _lazy_total(value: Any, addends: list[Addend] | None, samples: int) -> LazyTotal | None:
    if (
        type(value) is not Tensor
        or not (value.requires_grad and scalars.are_plain(value.device))
        or value.ndim
        or len(addends or ()) > 1
    ):
        return None
    key, count = (addends[0].key, _count(addends[0], samples)) if addends else (SAMPLES, samples)
    is_wide = value.dtype in (torch.float32, torch.float64)
    return LazyTotal(value, count, key) if is_wide and not isinstance(count, Tensor) else None


def total_of(terms: Terms) -> Tensor:
    """An evaluation need not have a loss."""
    return torch.as_tensor(terms["loss"].total if "loss" in terms else 0.0, dtype=torch.float64)


def parts_of(term: Mean | LazyTotal) -> Mapping[str, Mean]:
    return term.parts if isinstance(term, Counted | LazyTotal) else {SAMPLES: term}


def scales_of(counts: Sequence[Mapping[str, float]], sizes: BatchSizes) -> Scales | None:
    """From the counts of each of a step's micro-batches. None if their losses can be added up as they are."""
    keys = {key for own in counts for key in own}
    columns = {key: [own.get(key, 0.0) for own in counts] for key in keys}
    has_no_boxes = BOXES in columns and not any(columns[BOXES])
    samples, own_sizes = sizes.samples, [float(end - start) for start, end in pairwise(sizes.bounds)]
    if len(keys) < 2 or (all(len(set(column)) < 2 for column in (*columns.values(), own_sizes)) and not has_no_boxes):
        return None
    return {key: samples / total for key, column in columns.items() if (total := divisor_of(key, math.fsum(column)))}


def with_scales(loss: Mean, scales: Scales, samples: int) -> Counted:
    """As a mean over the samples of the step."""
    parts = parts_of(loss)
    return Counted(sum((part.total * scales.get(key, 0.0) for key, part in parts.items()), 0.0), samples, parts)


def values_of(result: Loss) -> Mapping[str, Any]:
    return result if isinstance(result, (dict, Mapping)) else {"loss": result}


def as_terms(
    values: Mapping[str, Any], micro: MicroBatch, addends: Mapping[str, list[Addend] | None], is_lazy: bool = False
) -> Terms:
    """`addends` are those of the values that a `CountWatcher` has followed. `is_lazy` allows a `LazyTotal`."""
    if "loss" not in values and (micro.step is not None or not values):
        raise InputError(f"The loss gave a dict with the keys {list(values)}. Name the one to minimise `loss`.")
    if "loss" in values and not isinstance(values["loss"], (Tensor, Mean)):
        kind = type(values["loss"]).__name__
        raise InputError(f"The loss is a {kind}. Return a scalar tensor or samerun.Mean(total, count).")
    terms: Terms = {}
    for name, value in values.items():
        if is_lazy and name == "loss" and (lazy := _lazy_total(value, addends.get(name), micro.size)):
            terms[name] = lazy
        elif not is_measure(value):
            terms[_check_name(name)] = _as_mean(name, value, micro.size, addends.get(name))
        elif micro.step is None:  # computing one takes the host, so only evaluation does
            terms[_check_name(name)] = Measure.of(value, micro.size)
    return terms


def _check_name(name: object) -> str:
    if not isinstance(name, str) or name in _RESERVED or name.startswith(("speed/", "val/")):
        raise InputError(f"The loss gave a metric named {name!r}, which metrics.jsonl cannot hold. Rename it.")
    return name


def _as_mean(name: str, value: Any, samples: int, addends: list[Addend] | None) -> Mean:
    if isinstance(value, Mean):
        return Mean(_scalar(f"The total of {name}", value.total), _scalar(f"The count of {name}", value.count))
    value = _scalar("The loss" if name == "loss" else f"The metric {name}", value)
    if not addends:
        return Mean(value * samples, samples)
    counts = {addend.key: _count(addend, samples) for addend in addends}
    if len(counts) == 1:
        ((key, count),) = counts.items()
        return Counted(total := total_of_addend(key, value, count), count, {key: Mean(total, count)})
    sums = {key: sum(_scalar(name, addend.value()) for addend in addends if addend.key == key) for key in counts}
    parts = {key: Mean(total_of_addend(key, sums[key], count), count) for key, count in counts.items()}
    return Counted(value * samples, samples, parts)


def _count(addend: Addend, samples: int) -> Tensor | float:
    count = samples if addend.divisor is None else addend.divisor
    return count.double() if isinstance(count, Tensor) else float(count)


def _scalar(what: str, value: Any) -> Tensor | float:
    if not isinstance(value, Tensor):
        if isinstance(value, Real):
            return float(value)
        hint = " Give it with its inputs, as in (metric, output, target)." * callable(value)
        raise InputError(f"{what} is a {type(value).__name__}, but must be a scalar tensor or a number.{hint}")
    if value.numel() != 1:
        raise InputError(
            f"{what} has the shape {tuple(value.shape)}, but must be a scalar.\n"
            "Return its mean, or samerun.Mean(values.sum(), values.numel())."
        )
    return (value.reshape(()) if value.ndim else value).double()


def prepare_criterion(
    criterion: Callable[[Any, Any], Loss], device: torch.device, float_dtype: torch.dtype | None
) -> Callable[[Any, Any], Loss]:
    if not isinstance(criterion, nn.Module):
        return criterion
    kind = type(criterion).__name__
    if next(criterion.parameters(), None) is not None:
        raise InputError(
            f"Task.criterion, a {kind}, has parameters, which would be neither trained nor saved.\n"
            "Make it a part of the model, and call it from Task.loss."
        )
    if getattr(criterion, "reduction", "mean") in ("sum", "none"):
        raise InputError(
            f"Task.criterion, a {kind}, has reduction={criterion.reduction!r}, but a loss must be a mean.\n"
            "Use reduction='mean', or return samerun.Mean(total, count) from a function."
        )
    criterion = copy.deepcopy(criterion).to(device, float_dtype) if list(criterion.buffers()) else criterion
    if type(criterion).forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
        return _counting(criterion)
    return criterion


def on_output_object(criterion: Callable[[Any, Any], Loss], takes_tensors: bool, output: Any, target: Any) -> Loss:
    """For a model that gives its results by name, as Transformers' do."""
    logits = output.get("logits")
    # With more dimensions, only the user knows which has the classes, and whether the labels are to be shifted.
    if takes_tensors and isinstance(logits, Tensor) and logits.ndim == 2:
        return criterion(logits[:, 0] if logits.shape[1] == target.ndim == 1 else logits, target)
    try:
        return criterion(output, target)
    except (TypeError, AttributeError) as error:
        if type(output).__name__ not in str(error):
            raise
        raise InputError(
            f"Task.criterion takes a tensor, but the model gives a {type(output).__name__} with {listing(output)}.\n"
            "Give a function that takes what it needs from there. For the model's own loss, leave criterion out."
        ) from None


def _counting(criterion: Any) -> Callable[[Tensor, Tensor], Mean]:
    """Cross-entropy or NLL as the sum, and what PyTorch's mean would divide it by."""
    summing = copy.copy(criterion)
    summing.reduction = "sum"

    def counted(output: Tensor, target: Tensor) -> Mean:
        total = _fused(summing, output, target) if output.numel() >= _LEAST_FUSED_LOGITS else summing(output, target)
        return Mean(total, count_of(target, summing.weight, summing.ignore_index))

    return counted


@compiled_with_run
def _fused(criterion: nn.Module, output: Tensor, target: Tensor) -> Tensor:
    return criterion(output, target)
