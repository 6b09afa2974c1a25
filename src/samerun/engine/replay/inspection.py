"""Looks into the step that is replayed, and into the one before it."""

import math
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from samerun.data.batches import StepBatch
from samerun.data.lookup import Sample, samples_of
from samerun.engine.phases import StepPhase
from samerun.engine.replay.measuring import Bench, Measure, gradient_norms, norms_of
from samerun.engine.replay.non_finite import Finding, Watcher
from samerun.engine.replay.suspects import NAMES, find_suspects, high_values, largest_first
from samerun.engine.run import Run
from samerun.engine.step.reducer import Totals
from samerun.hooks.dispatch import Hooks
from samerun.optim.loss_scale import LossScale

Norms = dict[str, tuple[float, float]]
"""By parameter, those of its gradient and of its update."""


@dataclass(frozen=True)
class Findings:
    """Of one phase."""

    phase: str | None
    step: Measure
    earlier: Mapping[str, Sequence[float]]
    """The logged losses and norms of the steps before."""
    samples: list[tuple[Sample, Measure]]
    """The largest norm first."""
    suspects: list[Sample]
    without_suspects: Measure | None
    non_finite: Finding | None = None
    is_repeatable: bool = True
    """Whether computing the step twice gave the same loss."""
    is_rescaled: bool = False
    """Whether fp16's loss scale made the gradients overflow, so that all was measured at a lower one."""

    @property
    def high(self) -> list[str]:
        return high_values(self.step, self.earlier)


@dataclass
class ParameterNorms:
    """It holds a copy of this rank's trainable weights, on the host, during the update."""

    by_phase: dict[str | None, Norms] = field(default_factory=dict)

    def before_passes(self, phase: StepPhase, batch: StepBatch) -> None: ...

    @contextmanager
    def updating(self, phase: StepPhase, totals: Totals) -> Iterator[None]:
        trainable, gradients = phase.updater.trainable, gradient_norms(phase, totals)
        changes = {name: shard.local.detach().to("cpu", copy=True) for name, shard in trainable.held.items()}
        yield
        for name, change in changes.items():
            change -= trainable.held[name].local.detach().cpu()
        updates = norms_of(trainable, changes)
        self.by_phase[phase.objective.phase] = {name: (gradients[name], updates[name]) for name in gradients}


class Inspection(ParameterNorms):
    def __init__(self, earlier: Sequence[Mapping[str, Any]], is_quiet: bool) -> None:
        """`earlier` are the log's lines of the steps before."""
        super().__init__()
        self.findings: list[Findings] = []
        self._earlier, self._is_quiet = earlier, is_quiet

    def attach(self, run: Run, hooks: Hooks) -> None:
        self._run: Run = weakref.proxy(run)  # or its model would outlive it
        self._hooks = hooks

    def before_passes(self, phase: StepPhase, batch: StepBatch) -> None:
        run, bench = self._run, Bench(self._run, self._hooks, phase, batch.micro_batches)
        step, watcher = bench.whole(), Watcher()
        if step.is_finite:
            is_repeatable = bench.whole().loss == step.loss
        else:
            with watcher.watching(run.placed.model.module):
                is_repeatable = not bench.whole().is_finite
        non_finite = watcher.first(run.runtime.world.cpu_group, has_stages=bool(run.runtime.dims.pp))
        with _lower_loss_scale(phase.updater.loss_scale, step, bench) as lower:
            found = self._of_samples(bench, phase.objective.phase, lower or step)
        self.findings.append(
            replace(found, non_finite=non_finite, is_repeatable=is_repeatable, is_rescaled=bool(lower))
        )

    def _of_samples(self, bench: Bench, name: str | None, step: Measure) -> Findings:
        run = self._run
        samples = samples_of(run.loader.source, run.config.batch.size, run.counters.step + 1, run.counters.position)
        values = [sample.value for sample in samples]
        measures = bench.by_embeddings() or self._each_alone(bench, values)
        keys = {key: f"{name}/{key}" if name else key for key in NAMES}
        earlier = {key: [line[k] for line in self._earlier if line.get(k) is not None] for key, k in keys.items()}

        def replacing(others: Mapping[int, int]) -> Measure:
            return bench.whole([values[others.get(place, place)] for place in range(len(samples))])

        places, without = find_suspects(step, measures, earlier, replacing, bench.couples_samples)
        for place in places:
            samples[place] = _with_worst_document_first(samples[place], partial(bench.alone, values, place))
        ranked = [(samples[place], measures[place]) for place in largest_first([one.grad_norm for one in measures])]
        suspects = [samples[place] for place in places]
        return Findings(name, step, earlier, ranked, suspects, without)

    def _each_alone(self, bench: Bench, values: Sequence[Any]) -> list[Measure]:
        """Each norm is weighted by the sample's count, so that the step's gradient is the mean of the samples'."""
        measures, shown_at = [], time.monotonic()
        for place, value in enumerate(values):
            measures.append(bench.alone(values, place, value))
            if time.monotonic() - shown_at > 5 and self._run.runtime.world.rank == 0 and not self._is_quiet:
                print(f"Measured {place + 1} of the step's {len(values)} samples.", file=sys.stderr)
                shown_at = time.monotonic()
        mean_count = math.fsum(one.divisor for one in measures) / len(measures) or 1.0
        return [one._replace(grad_norm=one.grad_norm * one.divisor / mean_count) for one in measures]


@contextmanager
def _lower_loss_scale(scale: LossScale | None, step: Measure, bench: Bench) -> Iterator[Measure | None]:
    """Yields the step at a scale that keeps its gradients finite, if only the scale has made them overflow."""
    if scale is None or step.is_finite or not math.isfinite(step.loss):
        yield None
        return
    state = scale.state_dict()
    try:
        while not step.is_finite and float(scale.scale) > 1:
            scale.load_state_dict(state | {"scale": float(scale.scale) / 16})
            step = bench.whole()
        yield step if step.is_finite else None
    finally:
        scale.load_state_dict(state)


def _with_worst_document_first(sample: Sample, measure: Callable[[Any], Measure]) -> Sample:
    """A packed row has several."""
    origins = sample.origins
    if len(origins) < 2 or not all(origin.alone for origin in origins):
        return sample
    measures = [measure(origin.alone()) for origin in origins if origin.alone]
    ordered = [origins[at] for at in largest_first([one.grad_norm * one.divisor for one in measures])]
    return replace(sample, find_origins=lambda: ordered)
