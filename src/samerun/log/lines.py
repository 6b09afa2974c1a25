"""The run's log: values wait on the device, and become lines of metrics.jsonl when they are flushed."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import takewhile
from operator import or_
from typing import Any, NamedTuple, TypeVar

from samerun.checkpoint.log_file import LogCopy, LogFile
from samerun.device import scalars
from samerun.errors import InputError
from samerun.log.blow_up import BlowUp
from samerun.log.speed import Speed
from samerun.optim.groups import MAIN
from samerun.optim.norm_window import NormWindow
from samerun.optim.updater import Outcome

Line = dict[str, Any]
T = TypeVar("T")
_ENCODER = json.JSONEncoder(allow_nan=False)


class PhaseResult(NamedTuple):
    phase: str | None
    """None without `Task.phases`, where the values have no prefix."""
    means: Mapping[str, scalars.Scalar]
    outcome: Outcome

    @property
    def values(self) -> dict[str, scalars.Scalar]:
        return {**self.means, **self.outcome.scheduled, **self.outcome.measured}


def joined(by_phase: Mapping[str | None, Mapping[str, T]]) -> Mapping[str, T]:
    """Each phase's values under its name. `loss` is the last one's, and `skipped` tells whether any was."""
    if None in by_phase:
        return by_phase[None]
    flags = [values["skipped"] for values in by_phase.values() if "skipped" in values]
    named = {f"{phase}/{name}": value for phase, values in by_phase.items() for name, value in values.items()}
    losses = [values["loss"] for values in by_phase.values() if "loss" in values]
    return ({"loss": losses[-1]} if losses else {}) | named | ({"skipped": reduce(or_, flags)} if flags else {})


class _Pending(NamedTuple):
    step: int
    samples: int
    counts: Mapping[str, int]
    results: Sequence[PhaseResult]
    started: float
    waited_seconds: float
    added: dict[str, scalars.Scalar]


class Log:
    def __init__(self, speed: Speed, blow_up: BlowUp) -> None:
        self.blow_up = blow_up
        self.file: LogFile | None = None
        """Set on the one rank that writes."""
        self.copy: LogCopy | None = None
        """Set on all ranks, if there are several."""
        self._extended: dict[int, Line] = {}
        """The lines that hooks have added to, which may be this rank's alone, by their `id`."""
        self.scores: dict[str, float | None] = {}
        """What is known on the host of the latest step: its values once flushed, and its evaluation's."""
        self._diverged_steps: dict[str, int] = {}
        """By phase."""
        self.windows: dict[str, NormWindow] = defaultdict(NormWindow)
        """Likewise."""
        self._speed = speed
        self._pending: list[_Pending] = []
        self.fresh: list[Line] = []
        """The lines that were written since `take_fresh`."""
        self.newest: Line = {}
        """The last line that was written."""
        self.added: dict[str, float] = {}
        """What hooks have added to that."""

    @property
    def waiting_additions(self) -> dict[str, scalars.Scalar] | None:
        """What hooks have added to the last line. None if that is written already."""
        return self._pending[-1].added if self._pending else None

    def add_step(
        self, step: int, counts: Mapping[str, int], results: Sequence[PhaseResult], started: float, waited: float
    ) -> None:
        """`started` is the step's start by `time.perf_counter`, and `waited` its seconds of waiting for data."""
        self._pending.append(_Pending(step, self._speed.step_samples, counts, results, started, waited, {}))
        self.scores = {}

    def add_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        values = {name: _finite(value) for name, value in scores.items()}
        self.scores |= values
        self._write([{"step": step, **values}], {})

    def add_value(self, name: str, value: scalars.Scalar) -> None:
        """To the last line. If that is still waiting, so does the value."""
        if self._pending:
            entry = self._pending[-1]
            taken = {
                *entry.counts,
                *joined({result.phase: dict.fromkeys(result.values, 0) for result in entry.results}),
            }
        else:
            taken = {*self.scores, *filter(_is_fixed, self.newest)} - self.added.keys()
        if name in taken or name in ("step", "samples") or name.startswith("speed/"):
            raise InputError(f"event.log was given the name {name}, which the log has already. Choose another.")
        if self._pending:
            self._pending[-1].added[name] = value
            return
        own = dict(takewhile(lambda item: _is_fixed(item[0]) and item[0] not in self.added, self.newest.items()))
        self.added[name] = float(value)
        self.newest[name] = self.scores[name] = _finite(self.added[name])
        if self.copy:
            self._extended[id(self.newest)] = self.newest
            self.copy.append(_as_text(self.newest))
        if self.file:
            self.file.amend(_as_text(own).removesuffix("}\n"), _as_text(self.newest))

    def flush(self) -> tuple[int, int]:
        """Read the waiting values in one GPU sync. Returns the longest streak of diverged steps, and its end."""
        pending, self._pending = self._pending, []
        if not pending:
            return 0, 0
        results = [result for entry in pending for result in entry.results]
        waiting = [s for r in results for s in (*r.means.values(), *r.outcome.measured.values(), r.outcome.diverged)]
        extras = [_update_norms(entry.results) | entry.added for entry in pending]
        read = scalars.read([*waiting, *(value for extra in extras for value in extra.values())])
        values, extra_values = iter(read), iter(read[len(waiting) :])
        # Wall time, since the GPU sync that pays for a step's work may be that read, or one in a hook or the caller.
        # Evaluations and saves come right after a flush, and so are left out.
        seconds = time.perf_counter() - pending[0].started
        phases = [result.phase or MAIN for result in results]
        samples, waited = sum(entry.samples for entry in pending), sum(entry.waited_seconds for entry in pending)
        speed = self._speed.of(len(pending), samples, phases, seconds, waited)
        lines, longest = [], (0, 0)
        for entry, extra in zip(pending, extras, strict=True):
            by_phase: dict[str | None, Line] = {}
            for result in entry.results:
                means = {name: _finite(next(values)) for name in result.means}
                measured = {name: _finite(next(values)) for name in result.outcome.measured}
                phase, skipped = result.phase or MAIN, bool(measured["skipped"])
                scheduled = {name: _finite(value) for name, value in result.outcome.scheduled.items()}
                by_phase[result.phase] = means | scheduled | measured | {"skipped": skipped}
                has_diverged = bool(next(values))
                if not result.outcome.is_listed:
                    self.blow_up.observe(phase, entry.step, means.get("loss"), has_diverged)
                    if means.get("loss") is not None and (norm := measured["grad_norm"]) is not None:
                        self.windows[phase].norms.append(norm)
                # A step that was skipped for another reason neither lengthens nor ends a streak.
                self._diverged_steps[phase] = (self._diverged_steps.get(phase, 0) + has_diverged) * skipped
                longest = max(longest, (self._diverged_steps[phase], entry.step))
            own, numbers = joined(by_phase), {name: next(extra_values) for name in extra}
            added = {name: numbers[name] for name in entry.added}
            self.scores = {**own, **{name: _finite(value) for name, value in added.items()}}
            finite = {name: _finite(value) for name, value in numbers.items()}
            lines.append({"step": entry.step, **entry.counts, **own, **speed, **finite})
            if entry.added and self.copy:
                self._extended[id(lines[-1])] = lines[-1]
        self._write(lines, added)
        return longest

    def waiting_lines(self) -> list[Line]:
        """As `flush` would write them now. They stay waiting, for the loop's own flush and the checks after it."""
        other = Log(self._speed, BlowUp(warns=False))
        other._pending = self._pending
        other.flush()
        return other.fresh

    def take_fresh(self) -> list[Line]:
        fresh, self.fresh = self.fresh, []
        return fresh

    def take_extended(self) -> str:
        lines, self._extended = self._extended.values(), {}
        return "".join(map(_as_text, lines))

    def state_dict(self) -> dict[str, Any]:
        flops, streaks = self._speed.flops_per_sample, self._diverged_steps
        own = {
            phase: {
                "diverged_steps": streaks.get(phase, 0),
                "flops_per_sample": flops.get(phase),
                "grad_norms": [*self.windows[phase].norms],
            }
            for phase in (MAIN, *streaks)
        }
        return own.pop(MAIN) | ({"phases": own} if own else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for phase, own in ({MAIN: state} | state.get("phases", {})).items():
            self._diverged_steps[phase] = own["diverged_steps"]
            self.windows[phase] = NormWindow(own.get("grad_norms", ()))
            if own.get("flops_per_sample") is not None:
                self._speed.flops_per_sample[phase] = own["flops_per_sample"]

    def _write(self, lines: list[Line], added: Mapping[str, float]) -> None:
        self.fresh += lines
        self.newest = lines[-1]
        self.added.clear()
        self.added |= added
        text = "".join(map(_as_text, lines)) if self.file or self.copy else ""
        if self.copy:
            self.copy.append(text)
        if self.file:
            self.file.append(text)


def _update_norms(results: Sequence[PhaseResult]) -> dict[str, scalars.Scalar]:
    """Only some steps have one, so it is among neither a step's metrics nor its scores."""
    return {
        f"{result.phase}/update_norm" if result.phase else "update_norm": result.outcome.update_norm
        for result in results
        if result.outcome.update_norm is not None and "update_norm" not in result.means
    }


def _is_fixed(name: str) -> bool:
    """`update_norm` gives way to a hook's value of that name, as it does to a task's metric."""
    return name.rpartition("/")[2] != "update_norm"


def _as_text(line: Line) -> str:
    return _ENCODER.encode(line) + "\n"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
