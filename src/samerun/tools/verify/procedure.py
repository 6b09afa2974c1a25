"""The steps of `samerun verify`: run one process, measure what rounding does to it, and compare each layout with it.

That is done twice: the widest precision that runs shows the smallest faults, and the run's own shows those of autocast.
"""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from samerun.config import FileConfig
from samerun.config.layout import ParallelDims
from samerun.config.parallel import micro_sizes
from samerun.config.schema import Checkpoint, Resume
from samerun.device.caveats import CaveatKind
from samerun.errors import InputError, SamerunError, TrainingError
from samerun.tools.verify import causes
from samerun.tools.verify.recording import Load
from samerun.tools.verify.report import Report, verdicts
from samerun.tools.verify.runner import run_trial
from samerun.tools.verify.tolerance import Baseline, Rounding, Tolerance
from samerun.tools.verify.trace import Difference, Key, Kind, Trace, Trial, compare, first_faults

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_ROOM_IN_LOSS_SCALE, _TRIES_FOR_LOSS_SCALE = 4, 3


@dataclass(frozen=True)
class _Types:
    """What a run computes in. The last two are for fsdp."""

    precision: str
    param_dtype: str | None = None
    reduce_dtype: str | None = None

    def __str__(self) -> str:
        own = [f"parallel.{key} {value}" for key, value in vars(self).items() if key != "precision" and value]
        return self.precision + f" with {' and '.join(own)}" * bool(own)

    def applied_to(self, config: FileConfig, layout: str) -> FileConfig:
        if not ParallelDims.parse(layout).fsdp:  # autocast is the nearest that one process has to param_dtype
            return config.updated(layout=layout, precision=self.param_dtype or self.precision)
        dtypes = {"param_dtype": self.param_dtype, "reduce_dtype": self.reduce_dtype}
        return config.updated(layout=layout, precision=self.precision, parallel=dtypes)


class Verification:
    def __init__(
        self, config: FileConfig, load: Load, layouts: Sequence[str], micros: Sequence[int], steps: int
    ) -> None:
        """`micros` are other micro-batch sizes to check, on one process."""
        look = Trial(config, steps, only_loads=True)
        if config.batch.micro is None and run_trial(load, look).has_batch_sampler:
            config = config.updated(batch={"micro": 1})
        size, micros = _micro_sizes(config, layouts, micros)
        self._micros = {f"micro={micro}": micro for micro in micros}
        self._given, self._layouts, self._steps = config, [*layouts, *self._micros], steps
        self._run, self._report = partial(run_trial, load), Report(self._layouts, has_micros=bool(micros))
        self._config = self._for_trials(config).updated(batch={"micro": size})
        self._has_other_micro = config.batch.is_auto or size != config.batch.micro_size
        if self._has_other_micro:
            self._report.note(f"batch.micro is not fixed, so the runs take {size}, unless a row names another size.")
        self._checked: set[tuple[str, _Types]] = set()

    def run(self) -> bool:
        """Print the report, and tell whether all checks have passed. A refused layout raises its InputError."""
        left = self._check_in(_Types("fp64"), self._layouts)
        if left and self._given.precision != "fp64":
            self._check_in(_Types("fp32"), left)
        for types in dict.fromkeys(map(self._own_types, self._layouts)):
            own = [layout for layout in self._layouts if self._own_types(layout) == types]
            if left := [one for one in own if one not in self._report.faulty and (one, types) not in self._checked]:
                self._check_in(types, left)
        self._report.finish()
        return not self._report.faulty

    def _own_types(self, layout: str) -> _Types:
        given = self._given
        is_sharded = layout not in self._micros and ParallelDims.parse(layout).fsdp
        dtypes = (given.parallel.param_dtype, given.parallel.reduce_dtype) if is_sharded else ()
        return _Types(given.precision, *dtypes)

    def _for_trials(self, given: FileConfig) -> FileConfig:
        """Settings that neither read nor write an existing run."""
        if given.resume.path:
            self._report.note("resume.path is left out: every run starts at step 0.")
        return given.updated(
            run_dir=None,
            stop_after=None,
            resume=Resume(),
            eval={"every": None},
            checkpoint=Checkpoint(every=None),
            log={"tensorboard": False, "wandb": None, "mlflow": None},
            parallel={"param_dtype": None, "reduce_dtype": None},
        )

    def _check_in(self, types: _Types, layouts: Sequence[str]) -> list[str]:
        """Returns the layouts that cannot run in these types. If they are the run's own types, that raises."""
        are_own = [layout for layout in layouts if self._own_types(layout) == types]
        try:
            trial, dtype = self._probe(types.applied_to(self._config, "single"))
        except SamerunError as error:
            if are_own:
                raise
            self._report.say(f"The task fails in {types}, so it is not checked in that: {_gist(error)}")
            return list(layouts)
        trial, reference = self._reference(trial, types)
        of_fsdp = [_DTYPES[name] for name in (types.param_dtype, types.reduce_dtype) if name]  # which no probe shows
        if not self._repeats(trial, reference, rounding := Rounding.coarsest(dtype, *of_fsdp)):
            self._report.faulty.update(self._layouts)
            self._report.say()
            return []
        baseline, refused = Baseline(self._run, trial, reference, rounding), []
        self._report.start_table(baseline)
        for layout in layouts:
            try:
                (self._check_micro if layout in self._micros else self._check)(layout, types, baseline)
            except InputError as error:
                if error.setting != "precision" or layout in are_own:
                    raise
                self._report.row(layout, [f"{types} is refused"])
                refused.append(layout)
            except SamerunError as error:
                self._report.row(layout, ["FAULT: the run failed"])
                self._report.fault(layout, f"{layout} fails in {types}, although one process does not.", [], str(error))
        self._checked.update((layout, types) for layout in layouts if layout not in refused)
        self._report.say()
        return refused

    def _probe(self, config: FileConfig) -> tuple[Trial, str]:
        """A trial that can take a step, with deterministic kernels if possible, and the narrowest type in it."""
        failure = None
        for deterministic in dict.fromkeys([True, config.deterministic]):
            trial = Trial(config, self._steps, has_other_micro=self._has_other_micro)
            trial = trial.with_settings(deterministic=deterministic)
            try:
                trace = self._run(trial.probe())
            except SamerunError as error:
                failure = error
                continue
            if failure:
                self._report.note(
                    f"The task fails with deterministic kernels alone, so repeats and resumes are held to the "
                    f"tolerance and not to the same bits: {_gist(failure)}"
                )
            return trial, trace.narrowest_dtype
        assert failure is not None
        raise failure

    def _reference(self, trial: Trial, types: _Types) -> tuple[Trial, Trace]:
        reference = self._run(trial)
        if trial.config.precision == "fp16":
            # At the edge of overflow, rounding would decide which steps are skipped.
            for _ in range(_TRIES_FOR_LOSS_SCALE):
                if scale := reference.lowered_loss_scale:
                    reference = self._run(replace(trial, loss_scale=scale / _ROOM_IN_LOSS_SCALE))
            trial = replace(trial, loss_scale=reference.first_loss_scale / _ROOM_IN_LOSS_SCALE)
            reference = self._run(trial)
        if len(reference.skipped_steps) == reference.last_step:
            raise TrainingError(
                f"All {reference.last_step} updates were skipped in {types}, so there is nothing to compare: the "
                "loss or its gradients are not finite, or nothing was counted."
            )
        self._report.say(
            f"Steps 1 to {reference.last_step} of {reference.total_steps:,}, in {types}. "
            + (f"One process stands in with autocast to {types.param_dtype}. " if types.param_dtype else "")
            + (f"Evaluation on {reference.evaluated_on}." if reference.evaluated_on else "The task has no val_data.")
        )
        return trial, reference

    def _repeats(self, trial: Trial, reference: Trace, rounding: Rounding) -> bool:
        """Whether a second identical run is the same. A task that differs from itself would widen its own tolerance."""

        def faults_of(again: Trial) -> list[Difference]:
            if trial.repeats_bits:
                return first_faults(compare(self._run(again), reference))
            differences = Tolerance(rounding, reference, []).compare(self._run(again))
            return first_faults([d for d in differences if d.key.kind <= Kind.SAMPLES or d.key[:2] <= (1, Kind.LOSS)])

        # Forks share their parent's string hashes, but a restarted job has new ones.
        hashes_vary = not self._checked and os.environ.get("PYTHONHASHSEED", "random") in ("", "random")
        if faults := faults_of(replace(trial, in_new_interpreter=hashes_vary)):
            cause = causes.HASH_ORDER if hashes_vary and not faults_of(trial) else causes.of_repeat(faults)
            self._fault(
                "single", "Two identical single-process runs differ, so no layout can be checked.", faults, cause
            )
        return not faults

    def _check(self, layout: str, types: _Types, baseline: Baseline) -> None:
        trial = replace(baseline.trial, config=types.applied_to(baseline.trial.config, layout))
        trace = baseline.reference if layout == "single" else self._run(trial)
        checked, excepted = self._split_off_exceptions(baseline.compare(trace), layout, trace)
        checked = checked if excepted else baseline.judge(trace)
        tolerance = baseline.tolerance
        for caveat in tolerance.caveats(trace) if tolerance and layout != "single" else ():
            self._report.note(caveat)
        if faults := first_faults(checked):
            cause = causes.of_layout(faults, trace, ParallelDims.parse(layout), baseline.depends_on_order)
            if any(layout == passed for passed, _ in self._checked):
                cause = causes.of_precision(str(types), has_param_dtype=bool(types.param_dtype))
            self._fault(layout, f"{layout} does not give the single-process run in {types}.", faults, cause)
        allowed = None if trial.repeats_bits or not tolerance else tolerance.allowed
        self._report.row(layout, [*verdicts(checked, excepted), self._check_resume(trial, trace, allowed)])

    def _split_off_exceptions(
        self, differences: list[Difference], layout: str, trace: Trace
    ) -> tuple[list[Difference], list[Difference]]:
        """The values to check, and those that a known exception covers.

        SyncBatchNorm on several data ranks changes every value of a step, so little is left to compare.
        """
        caveats = " ".join(caveat.text for caveat in trace.caveats if caveat.kind is CaveatKind.SYNC_BATCHNORM)
        if not (caveats and ParallelDims.parse(layout).data_ranks > 1 and first_faults(differences)):
            return differences, []
        self._report.exception(
            f"{caveats} Only the initial weights, the samples and the resume are checked. "
            "Turn it off to check the rest."
        )
        return (
            [d for d in differences if not d.key.step or d.key.kind is Kind.SAMPLES],
            [d for d in differences if d.key.step and d.key.kind is not Kind.SAMPLES],
        )

    def _check_micro(self, label: str, types: _Types, baseline: Baseline) -> None:
        config = baseline.trial.config
        other = config.updated(batch={"micro": self._micros[label]})
        trace = self._run(replace(baseline.trial, config=other, has_other_micro=True))
        if faults := first_faults(differences := baseline.judge(trace, has_other_micro=True)):
            # With `randomness: sample`, the numbers do not come from the generators that a probe watches.
            is_random = self._run(baseline.trial.with_settings(randomness="micro-batch").probe()).uses_random_numbers
            randomness = config.randomness if is_random else None
            cause = causes.of_micro(faults, baseline.reference, randomness, baseline.order_matters)
            title = f"batch.micro {self._micros[label]} does not give the run of {config.batch.micro_size} in {types}."
            self._fault(label, title, faults, cause)
        self._report.row(label, [*verdicts(differences, []), "-"])

    def _check_resume(self, trial: Trial, unbroken: Trace, allowed: dict[Key, float] | None) -> str:
        layout, half = trial.config.layout, unbroken.last_step // 2
        if not half:
            return "-"
        with tempfile.TemporaryDirectory(prefix="samerun-verify-") as folder:
            trial = trial.with_settings(run_dir=Path(folder))
            try:
                stopped = self._run(trial.with_settings(stop_after=f"{half} steps"))
                resumed = self._run(trial)
            except SamerunError as error:
                self._report.fault(layout, f"{layout} fails to stop after step {half} and resume.", [], str(error))
                return "FAULT"
        if faults := first_faults([d for d in compare(stopped, unbroken, allowed) if d.key.step <= half]):
            self._fault(layout, f"Two identical runs on {layout} differ.", faults, causes.of_repeat(faults))
            return "FAULT"
        after = [d for d in compare(resumed, unbroken, allowed) if d.key.step > half or d.actual]
        if faults := first_faults(after):
            title = f"{layout}, stopped after step {half} and resumed, does not give its unbroken run."
            self._fault(layout, title, faults, causes.of_resume(faults, resumed, unbroken))
            return "FAULT"
        return "ok" if allowed else "ok, same bits"

    def _fault(self, layout: str, title: str, faults: list[Difference], cause: str) -> None:
        self._report.fault(layout, title, [*causes.describe(faults), f"Likely cause: {cause}"])


def _gist(error: SamerunError) -> str:
    """A traceback's own message, or else the first line."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith((" ", "Traceback"))]
    return lines[0] if lines else ""


def _micro_sizes(config: FileConfig, layouts: Sequence[str], asked: Sequence[int]) -> tuple[int, Sequence[int]]:
    """The size for all layouts, and the other sizes to compare with it.

    auto may take any, so two small ones stand for all. A whole batch that a layout splits is also run whole.
    """
    batch = config.batch
    if not (batch.is_auto or (batch.is_whole and not config.exact)):
        return batch.micro_size, asked
    allowed = [micro_sizes(batch, config.parallel.pipeline_schedule, ParallelDims.parse(text)) for text in layouts]
    common = [size for size in batch.micro_sizes() if all(size in own for own in allowed)] or batch.micro_sizes()[:1]
    if batch.is_whole:
        return common[-1], [*asked, *[batch.size] * (common[-1] != batch.size)]
    size = common[:2][-1]
    return size, asked or [other for other in batch.micro_sizes() if other != size][:1]
