"""Durations, and the clock that turns them into steps."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from samerun.errors import InputError, suggest

WORK_UNITS = "step", "epoch", "sample", "token"
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_UNITS = *WORK_UNITS, "interval", "%", *SECONDS
DATA_UNITS = "epoch", "sample", "token"
_ABBREVIATIONS = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "hr": "hour", "d": "day"}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_DURATION = re.compile(rf"({_NUMBER})(?:([kmbt])\s+|\s*)([a-z]+|%)")


@dataclass(frozen=True)
class Duration:
    amount: Fraction
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Duration":
        """Read "3 epochs", "2M samples" or "5%". A ValueError completes the sentence "<key> ..."."""
        match = _DURATION.fullmatch(text.strip().lower())
        if not match:
            raise ValueError(f'is {text!r}, which is no duration. Give a number and a unit, as in "100 steps".')
        number, multiplier, word = match.groups()
        singular = word.removesuffix("s") or word
        unit = "%" if word == "percent" else _ABBREVIATIONS.get(singular, singular)
        if unit not in _UNITS:
            hint = suggest(word, plural(_UNITS)) or f" Use one of {', '.join(plural(_UNITS))}."
            raise ValueError(f"is {text!r}, but {word} is no unit.{hint}")
        return cls(Fraction(number) * _MULTIPLIERS[multiplier or ""], unit)

    @property
    def seconds(self) -> float | None:
        """The length, if this is a duration by the wall clock."""
        return float(self.amount * SECONDS[self.unit]) if self.unit in SECONDS else None


def two_readings(text: str) -> tuple[str, str] | None:
    """If "10.000 steps" is ambiguous: its reading with a thousands separator, and with a decimal point."""
    match = re.fullmatch(r"([1-9]\d{0,2})\.(\d{3})\s*([a-z]+)", text.strip().lower())
    if not match or match[3] == "percent":
        return None
    whole, decimals, word = match.groups()
    # 1.125 epochs is a likely fraction. 1.125 steps is not, and nor is one that ends in a zero.
    if not (word.removesuffix("s") in ("step", "sample", "token") or decimals.endswith("0")):
        return None
    fraction = f"{whole}.{decimals}".rstrip("0").rstrip(".") if decimals.endswith("0") else f"{whole}.{decimals}0"
    return f"{whole}{decimals} {word}", f"{fraction} {word}"


def plural(units: tuple[str, ...]) -> list[str]:
    return [unit if unit == "%" else f"{unit}s" for unit in units]


@dataclass(frozen=True)
class Clock:
    """Converts durations to whole steps, rounding up."""

    duration: str
    interval: str
    batch_size: int
    epoch_samples: int | None
    tokens_per_sample: float | None
    changes: tuple[tuple[int, int], ...] = ()
    """The steps done and the samples consumed at each point where a resume has changed the batch's size."""

    @property
    def total_steps(self) -> int:
        return self.steps(self.duration, "duration")

    @property
    def interval_steps(self) -> int:
        return self.every(self.interval, "interval")

    def steps(self, text: str, setting: str) -> int:
        """The step at which this much of the run is done."""
        duration = Duration.parse(text)
        if self.changes and duration.unit == "interval":
            interval = Duration.parse(self.interval)
            duration = Duration(duration.amount * interval.amount, interval.unit)
        steps = duration.amount * self._steps_in(duration.unit, text, setting)
        return self._step_reaching(steps * self.batch_size) if duration.unit in DATA_UNITS else math.ceil(steps)

    def last(self, text: str, setting: str) -> int:
        """How many steps this last part of the run has.

        With data, it begins where a run that is so much shorter ends. Rounding up both could make them overlap.
        """
        whole, part = Duration.parse(self.duration), Duration.parse(text)
        if not (part.amount and whole.unit in DATA_UNITS and part.unit in DATA_UNITS):
            return self.every(text, setting)
        before = whole.amount * self._steps_in(whole.unit, self.duration, "duration")
        before -= part.amount * self._steps_in(part.unit, text, setting)
        return max(1, self.total_steps - self._step_reaching(before * self.batch_size))

    def _step_reaching(self, samples: Fraction) -> int:
        step, consumed = 0, 0
        for next_step, next_consumed in self.changes:
            if samples <= next_consumed:
                return step + math.ceil((samples - consumed) * (next_step - step) / (next_consumed - consumed))
            step, consumed = next_step, next_consumed
        return step + math.ceil((samples - consumed) / self.batch_size)

    def every(self, text: str, setting: str) -> int:
        """How many steps this takes from now on."""
        duration = Duration.parse(text)
        return math.ceil(duration.amount * self._steps_in(duration.unit, text, setting))

    def _steps_in(self, unit: str, text: str, setting: str) -> Fraction:
        match unit:
            case "step":
                return Fraction(1)
            case "interval":
                return Fraction(self.interval_steps)
            case "%":
                return Fraction(self.total_steps, 100)
            case "sample":
                return Fraction(1, self.batch_size)
            case "epoch" if self.epoch_samples is not None:
                return Fraction(self.epoch_samples, self.batch_size)
            case "token" if self.tokens_per_sample is not None:
                return 1 / (self.batch_size * Fraction(self.tokens_per_sample))
        lack = {
            "epoch": "train_data is a stream of unknown length",
            "token": "Task.tokens_per_sample is not set",
        }
        raise InputError(f"{setting} is {text}, but {lack[unit]}.\nGive {setting} in steps or samples.", setting)
