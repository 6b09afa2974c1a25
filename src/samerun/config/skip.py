"""The settings that leave a step without its update."""

import re
from collections.abc import Iterable
from functools import cache

from pydantic import Field, field_validator

from samerun.config.section import Positive, Section

Entry = int | str
"""A step, or a range of steps that includes both its ends."""


class Skip(Section):
    steps: list[Entry] = Field(default_factory=list)
    """Steps and ranges, such as [1200, "1300-1310"], that make no update. They still count, so the data keeps its
    order. A resume may change those that are yet to come."""
    spikes: Positive | None = None
    """Skip a step whose gradient norm is this many standard deviations above that of the last 128, such as 6."""

    def lists(self, step: int) -> bool:
        return bool(self.steps) and any(step in span_of(entry) for entry in self.steps)

    @field_validator("steps", mode="before")
    @classmethod
    def _check_steps(cls, value: object) -> object:
        entries = list(value) if isinstance(value, list | tuple | range) else [value]
        for entry in entries:
            if not (span := span_of(str(entry))):
                raise ValueError(f'has {entry!r}, which ends before it starts. Write "{span.stop - 1}-{span.start}".')
            if span.start == 0:
                raise ValueError(f"has {entry!r}, but the first step is 1.")
        return entries


@cache
def span_of(entry: Entry) -> range:
    if not (match := re.fullmatch(r" *([0-9]+) *(?:- *([0-9]+) *)?", str(entry))):
        raise ValueError(f'has {entry}, which is no step or range of steps. Write them as in [1200, "1300-1310"].')
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def first_difference(old: Iterable[Entry], new: Iterable[Entry]) -> int | None:
    """The first step that only one of two lists has, however they are written."""
    sides = [*map(span_of, old)], [*map(span_of, new)]
    edges = sorted({edge for spans in sides for span in spans for edge in (span.start, span.stop)})
    return next((step for step in edges if sum(any(step in span for span in spans) for spans in sides) == 1), None)
