"""Shows the run on standard output: a bar on a terminal, and plain lines elsewhere."""

import json
import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from samerun.checkpoint.log_file import METRICS
from samerun.checkpoint.store import Store
from samerun.errors import listing
from samerun.hooks.base import Event, Hook
from samerun.log.printing import forgiving
from samerun.log.spikes import Spikes, replay_command
from samerun.paths import without_secrets
from samerun.storage import storage_of

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_REDRAWS = 0.1
_STARVED_FRACTION = 0.3
_MOST_SPIKES, _IN_STEPS = 10, 1000
_RECENT_BYTES = 2**18
"""Of the log: some hundred lines."""


class Progress(Hook):
    """Every run has one. Give the trainer `Progress(quiet=True)` to print nothing."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.is_quiet = quiet
        self._console: Console | None = None
        self._bar: progress.Progress | None = None
        self._started = 0.0, 0
        self._first_step_ended = 0.0
        self._shown_at = 0.0
        self._status, self._has_evaluated = "", False
        self._starved_steps, self._starved_seconds, self._has_warned_of_loader = 0, 0.0, False
        self._spikes: _SpikeNotes | None = None
        self._skipped = 0

    def on_start(self, event: Event) -> None:
        if self.is_quiet or event.trainer.rank != 0:
            return
        self._console = Console(file=forgiving(sys.stdout), markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._console.print(event.summary)
        if event.trainer.config.compile and event.step < event.trainer.total_steps:
            self._console.print("The first step and the first evaluation compile, which can take minutes.")
        self._started, self._skipped = (time.monotonic(), event.step), 0
        self._shown_at, self._status, self._has_evaluated = -math.inf, "", False
        if not (self._spikes and self._spikes.continues_at(event)):
            self._spikes = _SpikeNotes(event)
        if self._console.is_interactive and event.step < event.trainer.total_steps:
            columns = (
                progress.BarColumn(20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar = progress.Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("", total=event.trainer.total_steps, completed=event.step)
            self._bar.start()

    def after_step(self, event: Event) -> None:
        if self._console is None:
            return
        now, total = time.monotonic(), event.trainer.total_steps
        # The estimate leaves out the first step, which compiles and starts the workers.
        if not (timed_steps := event.step - self._started[1] - 1):
            self._first_step_ended = now
        if lines := [line for line in event.lines if "loss" in line]:
            self._status = _describe(lines[-1])
            if timed_steps > 0:
                left = (now - self._first_step_ended) / timed_steps * (total - event.step)
                self._status += f"  {timedelta(seconds=round(left))} left"
            self._watch_loader(self._console, lines)
        self._report(self._console, event)
        is_due = now - self._shown_at >= (_SECONDS_BETWEEN_REDRAWS if self._bar else _SECONDS_BETWEEN_LINES)
        if event.step == total or (lines and is_due and not self._bar):
            self._console.print(f"step {event.step}/{total}  {self._status}")
            self._shown_at = now
        elif self._bar and is_due:
            self._bar.update(self._bar.task_ids[0], completed=event.step, description=self._status, refresh=True)
            self._shown_at = now

    def after_eval(self, event: Event) -> None:
        self._has_evaluated = True
        if self._console:
            scores = "  ".join(f"{name} {value:.4f}" for name, value in event.metrics.items())
            self._console.print(f"step {event.step}/{event.trainer.total_steps}  {scores}")

    def on_end(self, event: Event) -> None:
        console, trainer = self._console, event.trainer
        self._release()
        if console is None:
            return
        self._report(console, event)
        if self._spikes and self._spikes.unprinted:
            console.print(f"Spikes that were not printed: {self._spikes.unprinted:,}. samerun report lists them.")
        (started_at, first_step), run_dir = self._started, trainer.config.run_dir
        if self._skipped > 1:
            console.print(f"Of the last {event.step - first_step:,} steps, {self._skipped:,} made no update.")
        if event.step >= trainer.total_steps and event.step == first_step and not self._has_evaluated:
            console.print(f"This run is already finished, at step {event.step}. Nothing was changed.")
        elif event.step >= trainer.total_steps:
            took = timedelta(seconds=round(time.monotonic() - started_at))
            console.print(f"Finished in {took}." + (f" The run is in {_shown(run_dir)}." if run_dir else ""))
        else:
            saved = _describe_saved(run_dir, event.step) if run_dir else ""
            console.print(f"Stopped at step {event.step} of {trainer.total_steps}.{saved}")
        if run_dir and (best := trainer.config.checkpoint.best):
            stored = (store := Store(run_dir)).retention()
            for step in replace(stored, settings=trainer.config.checkpoint).ranked()[:1]:
                console.print(f"The best checkpoint by {best.metric} is {_shown(store.path(step))}.")
                if stored.ranked()[:1] != [step]:
                    console.print(f"No step was saved under that setting, so give commands --step {step}, not --best.")

    def _report(self, console: Console, event: Event) -> None:
        if not event.lines:
            return
        for note in self._spikes.of(event.lines) if self._spikes else ():
            console.print(note)
        if skipped := [str(line["step"]) for line in event.lines if line.get("skipped")]:
            console.print(f"Skipped the update of step {listing(skipped)}.")
            self._skipped += len(skipped)

    def _watch_loader(self, console: Console, lines: Sequence[Mapping[str, Any]]) -> None:
        for line in lines:
            waiting = line["speed/data_wait_share"]
            is_starved = waiting > _STARVED_FRACTION
            self._starved_seconds = self._starved_seconds + line["speed/step_seconds"] if is_starved else 0
            # Many steps too, since the first ones wait for the workers to start.
            self._starved_steps = self._starved_steps + 1 if is_starved else 0
            if self._starved_steps > 20 and self._starved_seconds > 1 and not self._has_warned_of_loader:
                self._has_warned_of_loader = True
                console.print(f"Steps spend {waiting:.0%} of their time waiting for data. Raise data.workers.")

    def _release(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._console = None


class _SpikeNotes:
    def __init__(self, event: Event) -> None:
        self._config, self._step = event.trainer.config, event.step
        self._spikes, self._printed = Spikes(self._config.skip.lists), deque[int](maxlen=_MOST_SPIKES)
        self.unprinted = 0
        if event.step and (run_dir := self._config.run_dir):  # so that a spike right after a resume is marked too
            path = run_dir / METRICS
            with suppress(OSError), storage_of(path).local_copy(path) as copy, copy.open("rb") as file:
                file.seek(max(0, copy.stat().st_size - _RECENT_BYTES))
                for text in file:
                    with suppress(ValueError, TypeError, KeyError):
                        if (line := json.loads(text))["step"] <= event.step:
                            self._spikes.begun_by(line)

    def continues_at(self, event: Event) -> bool:
        """A caller may open many short loops of one trainer."""
        return event.trainer.config is self._config and event.step == self._step

    def of(self, lines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
        config, printed = self._config, self._printed
        for line in lines:
            step = self._step = line["step"]
            if not (name := self._spikes.begun_by(line)):
                continue
            if len(printed) == _MOST_SPIKES and step - printed[0] < _IN_STEPS:
                self.unprinted += 1
                continue
            printed.append(step)
            note = f"Spike at step {step}: {name} is {'not finite' if line[name] is None else f'{line[name]:.3g}'}."
            command = config.run_dir and replay_command(step, config.run_dir, hasattr(config, "task"))
            yield f"{note} To explain it: {command}" if command else note


def _shown(path: Path) -> str:
    return without_secrets(str(path))


def _describe_saved(run_dir: Path, step: int) -> str:
    """Leaving the loop by `break` saves nothing, so only the folder can tell."""
    newest = max(Store(run_dir).steps(), default=None)
    if newest is None:
        return " Nothing is saved."
    if newest == step:
        return f" It is saved in {_shown(run_dir)}, and goes on from there."
    return f" It goes on from step {newest}, the last one saved in {_shown(run_dir)}."


def _describe(line: Mapping[str, Any]) -> str:
    unit = "tokens" if "speed/tokens_per_second" in line else "samples"
    prefixes = [name.removesuffix("grad_norm") for name in line if name.rpartition("/")[2] == "grad_norm"]
    losses = {name: line[name] for prefix in prefixes if (name := f"{prefix}loss") in line}
    parts = [f"{name} {'not finite' if loss is None else f'{loss:.4f}'}" for name, loss in losses.items()]
    parts += [f"lr {line['lr']:.2e}"] if "lr" in line else []
    speed = line[f"speed/{unit}_per_second"]
    parts.append(f"{speed:{',.0f' if speed >= 10 else '.2g'}} {unit}/s")
    parts.append(_scaled(line["speed/flops"], "FLOP/s"))
    if "speed/mfu" in line:
        parts.append(f"MFU {line['speed/mfu']:.0%}")
    return "  ".join([*parts, _scaled(line["speed/peak_memory"], "B")])


def _scaled(value: float, unit: str) -> str:
    thousands = min(5, int(math.log10(max(value * 1.001, 1)) // 3))  # so that 999.9 does not print as 1e+03
    return f"{value / 1000**thousands:.3g} {' kMGTP'[thousands].strip()}{unit}"
