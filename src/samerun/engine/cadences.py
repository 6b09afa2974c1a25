"""When a run logs, evaluates, saves and ends."""

import time
from collections.abc import Callable, Sequence

from samerun.config import Config
from samerun.config.duration import Clock, Duration
from samerun.config.skip import span_of
from samerun.errors import InputError


class Cadences:
    def __init__(self, config: Config, clock: Clock, has_val_data: bool, phases: Sequence[str | None]) -> None:
        _refuse_unused(config, has_val_data)
        if any(config.recipe_of(phase).schedule.plateau for phase in phases) and not config.eval.every:
            raise InputError(
                "schedule.plateau looks at its metric after each evaluation. Set eval.every, with val_data.",
                "schedule.plateau",
            )

        self.total_steps = clock.total_steps
        for entry in config.skip.steps:
            if span_of(entry)[-1] > self.total_steps:
                raise InputError(
                    f"skip.steps has {entry}, but the whole run has {self.total_steps} steps. Lower or remove it.",
                    "skip.steps",
                )
        self.log_steps = self._update_norm_steps = clock.every(config.log.every, "log.every")
        if (best := config.checkpoint.best) and not best.metric.startswith(("val/", "val_ema/")):
            self.log_steps = 1  # any step may be the best, and only the host can tell
        self.eval_steps, _ = _resolve(config.eval.every, "eval.every", clock.every)
        self._save_steps, self._save_seconds = _resolve(config.checkpoint.every, "checkpoint.every", clock.every)
        self._keep_steps, _ = _resolve(config.checkpoint.keep_every, "checkpoint.keep_every", clock.every)
        stop_steps, self._stop_seconds = _resolve(config.stop_after, "stop_after", clock.steps)
        self.last_step = min(self.total_steps, stop_steps or self.total_steps)
        self._has_val_data, self._evaluates_at_start = has_val_data, config.eval.at_start
        self._started_at = self._saved_at = time.monotonic()
        self._is_running = False

    def logs_at(self, step: int) -> bool:
        return step % self.log_steps == 0 or step == self.total_steps or self.evaluates_at(step)

    def measures_update_at(self, step: int, phase_every: int) -> bool:
        """At a phase's last step up to each multiple of `log.every`, and up to the end. Other flushes do not count,
        as a resumed run has them at other steps."""
        return -step % self._update_norm_steps < phase_every or self.total_steps - step < phase_every

    def evaluates_at(self, step: int) -> bool:
        if step == 0:
            return self._evaluates_at_start
        return self._has_val_data and (step == self.total_steps or _is_multiple(step, self.eval_steps))

    def watches_plateau_at(self, step: int) -> bool:
        """Not at the last step's evaluation, which a run that is extended would have had in addition."""
        return _is_multiple(step, self.eval_steps)

    def saves_at(self, step: int) -> bool:
        return step == self.last_step or _is_multiple(step, self._save_steps) or self.keeps_at(step)

    def keeps_at(self, step: int) -> bool:
        return _is_multiple(step, self._keep_steps)

    # By this rank's wall clock. Ranks must agree before they act on these.

    def note_start(self) -> None:
        """The clocks run on over a loop that was left early. Else a caller of many short loops would never save."""
        if not self._is_running:
            self._started_at = self._saved_at = time.monotonic()
        self._is_running = True

    def note_stop(self) -> None:
        self._is_running = False

    def note_save(self) -> None:
        self._saved_at = time.monotonic()

    def is_time_to_save(self) -> bool:
        return self._save_seconds is not None and time.monotonic() - self._saved_at >= self._save_seconds

    def is_time_to_stop(self) -> bool:
        return self._stop_seconds is not None and time.monotonic() - self._started_at >= self._stop_seconds


def _resolve(text: str | None, setting: str, in_steps: Callable[[str, str], int]) -> tuple[int | None, float | None]:
    """A duration in steps, or else in seconds."""
    seconds = Duration.parse(text).seconds if text else None
    return (in_steps(text, setting), None) if text and not seconds else (None, seconds)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0


def _refuse_unused(config: Config, has_val_data: bool) -> None:
    best = config.checkpoint.best
    for key, is_set in ("eval.every", config.eval.every), ("eval.at_start", config.eval.at_start):
        if is_set and not has_val_data:
            raise InputError(f"{key} is set, but the task has no val_data. Remove one, or add the other.", key)
    if not has_val_data and best and best.metric.startswith(("val/", "val_ema/")):
        raise InputError(
            f"checkpoint.best.metric is {best.metric}, but the task has no val_data.",
            "checkpoint.best.metric",
        )
    if config.run_dir is None and config.checkpoint != type(config.checkpoint)():
        raise InputError("checkpoint is set, but without run_dir nothing is written. Set run_dir.", "checkpoint")
