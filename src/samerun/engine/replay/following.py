"""Holds the steps that are computed again to the run's log, and shows how far they have come."""

import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from samerun.checkpoint.history import History, Stretch
from samerun.hooks import Event, Hook
from samerun.log.drift import Drift, Gap, narrowest

_SECONDS_BETWEEN_LINES = 5.0
_COMPARED = "step", "loss", "grad_norm", "lr", "skipped", "loss_scale"
"""What hooks log may be anything, such as the time of day."""


@dataclass(frozen=True)
class Verdict:
    gap: Gap | None
    """The first value that is further from the logged one than the promise allows."""
    is_rounding: bool
    """Whether rounding could explain all gaps, had the promise allowed any."""
    has_same_bits: bool
    """At the last step."""
    blind_from: int | None
    exceptions: list[str]
    """Why these steps need not be the run's, on this layout or machine."""


class Follower(Hook):
    """Only rank 0's reads the log."""

    def __init__(self, history: History, start: int, last: int, is_quiet: bool) -> None:
        self._start, self._last, self._is_quiet = start, last, is_quiet
        self._logged = (line for line in history.lines() if "samples" in line)
        self._next: dict[str, Any] = {"step": 0}
        self._drift = Drift("float64")
        self._promised_until, self._has_same_bits = start, False
        self._exceptions: dict[str, None] = {}
        self._started = self._shown_at = time.monotonic()

    def begin(self, then: Stretch, now: Stretch) -> None:
        self._drift.dtype = narrowest(self._drift.dtype, then.dtype, now.dtype)
        self._drift.has_router = then.has_router
        self._drift.reactive = ["lr"] * then.has_plateau + ["skipped"] * bool(then.settings["skip"]["spikes"])
        if self._promised_until == now.after and then.same_bits_as(now):
            self._promised_until = then.until or self._last
        layouts = then.machine.get("layout"), now.machine["layout"]
        if then.settings["parallel"]["sync_batchnorm"] and layouts[0] != layouts[1]:
            self._exceptions["parallel.sync_batchnorm depends on the number of data ranks"] = None
        if then.settings["buffers"] == "first-rank" and layouts[0] != layouts[1]:
            self._exceptions["buffers: first-rank depends on the number of data ranks"] = None
        if (device := then.machine.get("device")) not in (None, now.machine["device"]):
            self._exceptions[f"the run was on {device}, where dropout may draw other masks"] = None

    def after_step(self, event: Event) -> None:
        self.on_end(event)
        now, done = time.monotonic(), event.step - self._start
        is_due = now - self._shown_at > _SECONDS_BETWEEN_LINES and event.step < self._last
        if is_due and event.trainer.rank == 0 and not self._is_quiet:
            left = timedelta(seconds=round((now - self._started) / done * (self._last - event.step)))
            print(f"Computing step {event.step} again, on the way to {self._last}. {left} left", file=sys.stderr)
            self._shown_at = now

    def on_end(self, event: Event) -> None:
        for line in event.lines if event.trainer.rank == 0 else ():
            if "samples" not in line or line["step"] <= self._start:
                continue
            while self._next["step"] < line["step"]:
                self._next = next(self._logged, {"step": sys.maxsize})
            names = [name for name in line if name.rpartition("/")[2] in _COMPARED]
            is_logged = self._next["step"] == line["step"]
            self._has_same_bits = is_logged and all(self._next.get(name) == line[name] for name in names)
            if is_logged:
                self._drift.add({name: line[name] for name in names}, self._next)

    def verdict(self) -> Verdict:
        drift = self._drift
        self._logged.close()
        is_promised = drift.first_unequal and drift.first_unequal.step <= self._promised_until
        gap = drift.first_unequal if is_promised else drift.first_beyond
        is_rounding = drift.first_beyond is None
        return Verdict(gap, is_rounding, self._has_same_bits, drift.blind_from, [*self._exceptions])
