"""The story of `samerun verify`: one process first, then what rounding does to it, then each layout."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samerun.config import FileConfig
from samerun.config.schema import Checkpoint, Eval, Resume
from samerun.errors import InputError, SamerunError, TrainingError
from samerun.verify import causes, exceptions
from samerun.verify.comparison import Difference, compare, first_faults, follows_from_statistics
from samerun.verify.report import Report, verdicts
from samerun.verify.tolerance import Rounding
from samerun.verify.trace import Key, Kind, Trace
from samerun.verify.trial import Runner, Trial


@dataclass(frozen=True)
class _Baseline:
    trial: Trial
    reference: Trace
    allowed: dict[Key, float] | None
    """None asks for the same bits."""
    depends_on_order: bool


class Verification:
    def __init__(self, config: FileConfig, layouts: Sequence[str], steps: int, runner: Runner) -> None:
        self._given, self._layouts, self._steps = config, layouts, steps
        self._run, self._report = runner.run, Report(layouts)

    def run(self) -> bool:
        """Print the report, and tell whether all is sound. A refused layout raises its InputError."""
        config, dtype = self._probe(self._attempts())
        refused = self._check_all(config, dtype, self._layouts)
        if refused:
            self._report.say()
            self._report.say(f"fp64 is refused by {', '.join(refused)}, so what follows is in {self._given.precision}.")
            config, dtype = self._probe([a for a in self._attempts() if a.precision != "fp64"])
            self._check_all(config, dtype, refused)
        self._report.finish()
        return self._report.is_sound

    def _attempts(self) -> list[FileConfig]:
        """From the settings that show most to the user's own. None reads or writes an existing run."""
        given = self._given
        if given.resume.path:
            self._report.note("resume.path is left out: every run starts at step 0.")
        if given.parallel.param_dtype or given.parallel.reduce_dtype:
            self._report.note("parallel.param_dtype and reduce_dtype are left out, as one process has neither.")
        config = _with(
            given,
            layout="single",
            run_dir=None,
            stop_after=None,
            resume=Resume(),
            eval=Eval(),
            checkpoint=Checkpoint(every=None),
            log=given.log.model_copy(update={"tensorboard": False}),
            parallel=given.parallel.model_copy(update={"param_dtype": None, "reduce_dtype": None}),
        )
        choices = dict.fromkeys([("fp64", True), (given.precision, True), (given.precision, given.deterministic)])
        return [_with(config, precision=precision, deterministic=flag) for precision, flag in choices]

    def _probe(self, attempts: list[FileConfig]) -> tuple[FileConfig, str]:
        """The first settings under which the task can take a step, and the narrowest type that it computes in."""
        failures: list[SamerunError] = []
        for config in attempts:
            try:
                trace = self._run(Trial(_with(config, compile=False), steps=1, watches_dtypes=True))
            except SamerunError as error:
                if config is attempts[-1]:
                    raise
                failures.append(error)
                continue
            if config.precision != attempts[0].precision:
                self._report.say(f"The task fails in fp64, so it runs in {config.precision}: {_gist(failures[0])}")
            if not config.deterministic:
                self._report.say(f"The task fails with deterministic kernels alone: {_gist(failures[-1])}")
            return config, trace.narrowest_dtype
        raise AssertionError("the last attempt returns or raises")

    def _check_all(self, config: FileConfig, dtype: str, layouts: Sequence[str]) -> list[str]:
        """Gives the layouts that need another precision."""
        trial = Trial(config, self._steps)
        reference = self._run(trial)
        if reference.skipped_steps == reference.last_step:
            raise TrainingError(
                f"All {reference.last_step} updates were skipped, so there is nothing to compare: the loss or its "
                "gradients are not finite, or nothing was counted. Under fp16, raise --steps to let the scale settle."
            )
        self._report.say(
            f"Steps 1 to {reference.last_step} of {reference.total_steps:,}, in {config.precision}. "
            + (f"Evaluation on {reference.evaluated_on}." if reference.evaluated_on else "The task has no val_data.")
        )
        if not self._repeats(trial, reference):
            return []
        baseline, refused = self._measure(trial, reference, Rounding(dtype)), []
        for layout in layouts:
            try:
                self._check(layout, baseline)
            except InputError as error:
                if error.setting != "precision" or config.precision == self._given.precision:
                    raise
                refused.append(layout)
            except SamerunError as error:
                self._report.row(layout, ["FAULT: the run failed"])
                self._report.fault(f"{layout} fails, although one process does not.", [], str(error))
        return refused

    def _repeats(self, trial: Trial, reference: Trace) -> bool:
        """A task that differs from itself would widen its own tolerance."""
        # Forks share their parent's string hashes, but a restarted job has new ones.
        hashes_vary = os.environ.get("PYTHONHASHSEED", "random") in ("", "random")
        faults = first_faults(compare(self._run(replace(trial, in_new_interpreter=hashes_vary)), reference))
        if faults:
            is_hashes = hashes_vary and not first_faults(compare(self._run(trial), reference))
            cause = causes.HASH_ORDER if is_hashes else causes.of_repeat(faults)
            self._fault("Two identical single-process runs differ, so no layout can be checked.", faults, cause)
        return not faults

    def _measure(self, trial: Trial, reference: Trace, rounding: Rounding) -> _Baseline:
        plain = replace(trial, config=_with(trial.config, exact=False))  # exact sums in one order, whatever is run
        # Opposite order alone shows nothing with two micro-batches, nor what float32 parts do to an fp64 run.
        nudged = compare(self._run(replace(plain, nudge=rounding.floor)), reference)
        floor = rounding.tolerance(reference, nudged)
        opposite = []
        if trial.config.batch.micro_batches > 1:
            opposite = compare(self._run(replace(plain, is_reversed=True)), reference, floor)
            opposite = [d for d in opposite if not follows_from_statistics(d.key, reference.statistics)]
        # A gap that rounding cannot explain comes from state that is carried between micro-batches.
        faults = [difference for difference in opposite if difference.is_fault]
        depends_on_order = any(fault.key.kind < Kind.BUFFER for fault in faults)
        if trial.config.exact:
            self._report.exact()
            return _Baseline(trial, reference, None, depends_on_order)
        allowed = floor if faults else rounding.tolerance(reference, nudged + opposite)

        self._report.tolerance(rounding, {difference.key: difference.gap for difference in opposite}, allowed)
        if faults:
            self._report.note("The order of micro-batches changes more than rounding can, so only the floor is used.")
        for caveat in rounding.caveats(reference, allowed):
            self._report.note(caveat)
        return _Baseline(trial, reference, allowed, depends_on_order)

    def _check(self, layout: str, baseline: _Baseline) -> None:
        trial = replace(baseline.trial, config=_with(baseline.trial.config, layout=layout))
        trace = baseline.reference if layout == "single" else self._run(trial)
        differences = compare(trace, baseline.reference, baseline.allowed)
        checked, excepted, reason = exceptions.split_off(differences, trial.config, baseline.reference, trace)
        if excepted:
            self._report.exception(reason)
        if faults := first_faults(checked):
            cause = causes.of_layout(faults, trace, baseline.depends_on_order)
            self._fault(f"{layout} does not give the single-process run.", faults, cause)
        self._report.row(layout, [*verdicts(checked, excepted), self._check_resume(trial, trace)])

    def _check_resume(self, trial: Trial, unbroken: Trace) -> str:
        layout, half = trial.config.layout, unbroken.last_step // 2
        if not half:
            return "-"
        with tempfile.TemporaryDirectory(prefix="samerun-verify-") as folder:
            config = _with(trial.config, run_dir=Path(folder))
            try:
                stopped = self._run(replace(trial, config=_with(config, stop_after=f"{half} steps")))
                resumed = self._run(replace(trial, config=config))
            except SamerunError as error:
                self._report.fault(f"{layout} fails to stop after step {half} and resume.", [], str(error))
                return "FAULT"
        if faults := first_faults([d for d in compare(stopped, unbroken) if d.key.step <= half]):
            self._fault(f"Two identical runs on {layout} differ.", faults, causes.of_repeat(faults))
            return "FAULT"
        after = [d for d in compare(resumed, unbroken) if d.key.step > half or d.actual]
        if faults := first_faults(after):
            title = f"{layout}, stopped after step {half} and resumed, does not give its unbroken run."
            self._fault(title, faults, causes.of_resume(faults, resumed, unbroken))
            return "FAULT"
        return "ok, same bits"

    def _fault(self, title: str, faults: list[Difference], cause: str) -> None:
        self._report.fault(title, [*causes.describe(faults), f"Likely cause: {cause}"])


def _with(config: FileConfig, **settings: Any) -> FileConfig:
    return config.model_copy(update=settings)


def _gist(error: SamerunError) -> str:
    """A traceback's own message, or else the first line."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith((" ", "Traceback"))]
    return lines[0] if lines else ""
