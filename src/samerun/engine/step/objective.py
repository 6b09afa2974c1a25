"""The computation of one micro-batch, which is the same on every layout."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from samerun.data.batches import BatchSizes, MicroBatch, split_batch
from samerun.device.precision import Precision
from samerun.device.randomness import Key
from samerun.distributed.connections import is_lost_connection
from samerun.engine.step.counting import SAMPLES, Addend, CountWatcher, total_of_addend
from samerun.engine.step.loss_checks import MetricWatcher, call_refusing_scores
from samerun.engine.step.losses import (
    Scales,
    Terms,
    as_terms,
    on_output_object,
    parts_of,
    prepare_criterion,
    values_of,
    with_scales,
)
from samerun.model.build import Model
from samerun.model.random.streams import Samples
from samerun.task import Loss, Mean

_NOTHING = nullcontext()


ForwardOnly = Callable[["Objective", Iterable[MicroBatch]], None]
"""Runs an objective on micro-batches, on the layout and without gradients."""

Reading = list[tuple[str, float, float]]
"""The key, the total and the count of each addend of one micro-batch's loss."""


@dataclass(frozen=True)
class Setting:
    """What every forward runs in."""

    model: Model
    precision: Precision
    device: torch.device
    batch_sizes: BatchSizes
    has_old_training: bool


class Objective:
    """From a micro-batch to its terms: placement, seeding, autocast, hooks and the task's loss."""

    is_scored = True
    """Whether its terms are added to the step's or the evaluation's totals."""

    def __init__(
        self,
        setting: Setting,
        loss: Callable[[Any, Any], Loss] | None,
        criterion: Callable[[Any, Any], Loss] | None = None,
        phase: str | None = None,
    ) -> None:
        self.seeder, self.phase = setting.model.seeder, phase
        self.listener: Callable[..., None] | None = None
        """Calls the hooks. It takes a point, the micro-batch, and the event's fields as keywords."""
        self._is_per_sample, self._input_dtype = setting.model.seeder.is_per_sample, setting.precision.input_dtype
        self._loss, self._precision, self._device = loss, setting.precision, setting.device
        self._compiler, self._batch_sizes = setting.model.compiler, setting.batch_sizes
        self.criterion = criterion and prepare_criterion(criterion, setting.device, self._input_dtype)
        self._is_pytorchs_criterion = str(getattr(criterion, "__module__", "")).startswith("torch.nn.")
        self.has_old_defaults, self.has_old_training = setting.model.has_old_defaults, setting.has_old_training
        self.counts, self._metrics = CountWatcher(), MetricWatcher()
        self._checks_scores = False
        self.scales: Scales | None = None
        """For the step that is being trained."""
        self.has_scalar_loss = False
        """Whether a training step's loss has been a scalar on this rank, and not a `Mean`."""
        self.has_counted_loss = False
        """Whether a cross-entropy has counted it. In code that is compiled as one graph, none is seen."""
        self.readings: list[Reading | None] | None = None
        """Only a trial has them: one for each forward that has ended on this rank, or None where it has raised."""
        self._autocasts, self._watches_training = setting.precision.autocasts, not self.has_old_training

    def trial(self, autocasts: bool = True, watches: bool = True) -> Self:
        """A copy for forwards that are no part of the run. It keeps their losses, and raises nothing."""
        trial = copy.copy(self)
        trial.is_scored, trial.listener, trial.scales, trial.readings = False, None, None, []
        trial._autocasts, trial._watches_training = autocasts, watches
        return trial

    @contextmanager
    def tolerating(self) -> Iterator[None]:
        """Around a trial's forward: an error becomes a reading of None."""
        assert self.readings is not None
        try:
            yield
        except Exception as error:
            if is_lost_connection(error):
                raise
            self.readings.append(None)

    @contextmanager
    def checking_scores(self) -> Iterator[None]:
        """Around the evaluation that a new run tries before its first step."""
        self._checks_scores = True
        try:
            yield
        finally:
            self._checks_scores = False

    def watching(self, micro: MicroBatch) -> AbstractContextManager[None]:
        """Around a forward and `finish`: finds the counts of cross-entropies."""
        watches = not self.has_old_defaults if micro.step is None else self._watches_training
        return self.counts if watches else _NOTHING

    def prepare(self, run: ForwardOnly, micro_batches: Sequence[MicroBatch], loss_factor: Tensor | None) -> None:
        """For a subclass: called with a step's micro-batches, before their passes."""

    @property
    def rounds_per_loss(self) -> int:
        """How many micro-batches of an evaluation each data rank runs for one call of the loss."""
        return 1

    def evaluate(self, run: ForwardOnly, micro_batches: Iterable[MicroBatch]) -> None:
        run(self, micro_batches)

    def stand_alone(self, model: nn.Module, micro: MicroBatch) -> Tensor:
        """A scalar whose graph holds one micro-batch's activations. Computing it needs no other micro-batch."""
        return torch.as_tensor(self.terms(model, micro)["loss"].total)

    def for_dry_run(self) -> "Objective":
        """An objective that needs the same memory, and runs on any number of micro-batches."""
        return self

    def key_of(self, micro: MicroBatch) -> Key:
        key: Key = ("evaluate",) if micro.step is None else ("step", micro.step)
        key = key if self._is_per_sample else (*key, micro.index)
        return key if self.phase is None else (*key, "phase", self.phase)

    def per_sample_rng(self, micro: MicroBatch) -> AbstractContextManager[object]:
        """Sets up per-sample random numbers. Also around a backward pass, for activation checkpointing."""
        self._compiler.begin_pass((self.phase, micro.step is None, micro.size))
        if not self._is_per_sample:
            return _NOTHING
        return self.seeder.per_sample(Samples(self._batch_sizes.start_of(micro), micro.size))

    def notify(self, point: str, micro: MicroBatch, **fields: Any) -> None:
        if self.listener and micro.step is not None and not micro.is_padding:
            self.listener(point, micro, phase=self.phase, **fields)

    def place(self, micro: MicroBatch) -> Any:
        return micro.to(self._device, self._input_dtype)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._precision.autocast(self._device) if self._autocasts else _NOTHING

    def terms(self, model: nn.Module, micro: MicroBatch) -> Terms:
        if self.readings is None:
            return self._terms(model, micro)
        with self.tolerating():
            self._terms(model, micro)
        return {}

    def _terms(self, model: nn.Module, micro: MicroBatch) -> Terms:
        batch = self.place(micro)
        if self.listener:
            self.notify("before_forward", micro, batch=batch)
        with self.per_sample_rng(micro), self.autocast(), self.watching(micro):
            self.seeder.begin(self.key_of(micro))
            if self._loss:
                result = self.call_loss(self._loss, model, batch)
                if self.listener:
                    return self.finish(micro, batch, None, None, lambda _output, _target: result)
                return self._counted(result, micro, is_lazy=True)
            return self._through_model(model, micro, batch)

    def _through_model(self, model: nn.Module, micro: MicroBatch, batch: Any) -> Terms:
        assert self.criterion is not None
        inputs, keywords, target = split_batch(batch)
        output, criterion = model(*inputs, **keywords), self.criterion
        if isinstance(output, dict):
            criterion = partial(on_output_object, criterion, self._is_pytorchs_criterion)
        return self.finish(micro, batch, output, target, criterion)

    def finish(
        self, micro: MicroBatch, batch: Any, output: Any, target: Any, criterion: Callable[[Any, Any], Loss]
    ) -> Terms:
        """Everything after the model's forward."""
        self.notify("after_forward", micro, batch=batch, output=output)
        self.notify("before_loss", micro, batch=batch, output=output, target=target)
        terms = self._counted(self.call_loss(criterion, output, target), micro)
        self.notify("after_loss", micro, batch=batch, output=output, target=target, terms=terms)
        return terms

    def call_loss(self, function: Callable[[Any, Any], Loss], first: Any, second: Any) -> Loss:
        has_metrics = "torchmetrics" in sys.modules and not self.has_old_defaults
        call = partial(self._metrics.call, function) if has_metrics else function
        return call_refusing_scores(partial(call, first, second)) if self._checks_scores else call(first, second)

    def _addends(self, values: Mapping[str, Any], micro: MicroBatch) -> dict[str, list[Addend] | None]:
        self.counts.note_size(micro.size)
        return {name: self.counts.addends(value) for name, value in values.items()}

    def _counted(self, result: Loss, micro: MicroBatch, is_lazy: bool = False) -> Terms:
        """Terms that hooks or other ranks get must not be lazy."""
        values = values_of(result)
        addends = self._addends(values, micro)
        self.counts.release()
        terms = as_terms(values, micro, addends, is_lazy)
        self.seeder.check_rng_use()
        if micro.step is None:
            return terms
        self.has_scalar_loss |= isinstance(values["loss"], Tensor)
        self.has_counted_loss |= bool(addends["loss"])
        if self.readings is not None:
            self.readings.append(_reading(terms["loss"], addends["loss"]))
        if self.scales is not None:
            terms["loss"] = with_scales(terms["loss"], self.scales, micro.size)
        return terms


def _reading(loss: Mean, addends: list[Addend] | None) -> Reading:
    counts = {key: float(part.count) for key, part in parts_of(loss).items()}
    if not addends:
        return [(SAMPLES, float(loss.total), counts[SAMPLES])]
    return [(key, total_of_addend(key, float(value()), counts[key]), counts[key]) for key, _, value in addends]
