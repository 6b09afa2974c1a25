"""What differs in the settings, data, versions and machines of two runs, and at which steps."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from samerun.checkpoint.history import History, Stretch
from samerun.checkpoint.record import Record
from samerun.config import changes
from samerun.config.changes import flatten
from samerun.hf.describing import public_settings
from samerun.paths import without_secrets

_OF_THE_ARITHMETIC = "layout", "parallel.*", "compile", "deterministic", "exact", "*.micro", "ema.device"
"""Of the settings that a resume may change, those that can change the rounding. The others change nothing."""


class Span(NamedTuple):
    """Steps in which neither run was resumed."""

    first: int
    last: int | None
    stretches: tuple[Stretch, Stretch]


@dataclass(frozen=True)
class Difference:
    key: str
    values: tuple[Any, Any]
    shapes_result: bool
    """If not, it changes the rounding at most."""
    from_step: int = 1
    to_step: int | None = None
    summary: str | None = None
    """For values that are too long to print, or that tell a reader little."""


def spans(histories: tuple[History, History]) -> list[Span]:
    def after(step: int, history: History) -> Stretch:
        return next(stretch for stretch in reversed(history.stretches) if stretch.after <= step)

    starts = sorted({stretch.after for history in histories for stretch in history.stretches})
    return [
        Span(start + 1, last, (after(start, histories[0]), after(start, histories[1])))
        for start, last in zip(starts, [*starts[1:], None], strict=True)
    ]


def differences(all_spans: list[Span]) -> list[Difference]:
    found: list[Difference] = []
    lasting: dict[str, int] = {}
    for span in all_spans:
        before, lasting = lasting, {}
        for one in (*_of_start(span), *_of_settings(*span.stretches), *_of_records(*span.stretches)):
            if (place := before.get(one.key)) is None or found[place].values != one.values:
                place = len(found)
                found.append(replace(one, from_step=span.first))
            found[place], lasting[one.key] = replace(found[place], to_step=span.last), place
    return found


def _of_start(span: Span) -> Iterator[Difference]:
    """`init` counts only before the first step, and `resume.optimizer` only where a branch begins."""
    if span.first == 1:
        yield from _between(({"init": _settings(one)["init"]} for one in span.stretches), shapes_result=True)
    kept = ({"resume.optimizer": one.keeps_optimizer or one.after + 1 < span.first} for one in span.stretches)
    yield from _between(kept, shapes_result=True)


def _of_settings(*stretches: Stretch) -> Iterator[Difference]:
    settings = [_settings(stretch) for stretch in stretches]
    shaping = set(changes.differences(settings[0], settings[1]))
    first, second = (dict(flatten(one)) for one in settings)
    if any(one["parallel.sync_batchnorm"] or one["buffers"] == "first-rank" for one in (first, second)):
        shaping.add("layout")  # the promise's exceptions
    for key in first | second:
        values = first.get(key), second.get(key)
        rounds = key != "parallel.timeout" and any(fnmatchcase(key, pattern) for pattern in _OF_THE_ARITHMETIC)
        rounds &= key != "layout" or "auto" not in values  # release 0.1 did not record what that stood for
        if (key in shaping and key != "layout") or (rounds and values[0] != values[1]):
            yield Difference(key, values, key in shaping)
    for one in _between(({"machine": stretch.machine} for stretch in stretches), shapes_result=False):
        if one.key != "machine.layout" and None not in one.values:
            yield replace(one, shapes_result=one.key == "machine.device")  # which draws other dropout masks


def _of_records(*stretches: Stretch) -> Iterator[Difference]:
    first, second = records = [stretch.record for stretch in stretches]
    for key, text in first.differences(second).items():
        values = [_described(record, key) for record in records]
        if key == "model":
            values = [{n: v for n, v in own.items() if other.get(n) != v} for own, other in (values, values[::-1])]
        yield Difference(
            key, (values[0], values[1]), True, summary=text.partition(": ")[2].replace(" -> ", " against ")
        )
    named = ({"commit": record.commit, "versions": record.versions} for record in records)
    for one in _between(named, shapes_result=False):
        if None not in one.values:
            yield replace(one, shapes_result=one.key == "commit")


def _settings(stretch: Stretch) -> dict[str, Any]:
    """With the layout that `auto` stood for."""
    settings = without_secrets(stretch.settings)
    return settings | {"layout": stretch.machine.get("layout", settings["layout"])}


def _between(sides: Iterable[Mapping[str, Any]], shapes_result: bool) -> Iterator[Difference]:
    first, second = (dict(flatten(side)) for side in sides)
    for key in first | second:
        if first.get(key) != second.get(key):
            yield Difference(key, (first.get(key), second.get(key)), shapes_result)


def _described(record: Record, key: str) -> Any:
    """What lies behind a key of `Record.differences`."""
    if key == "model":
        config = public_settings(json.loads(record.transformers["config"])) if record.transformers else {}
        return dict(flatten({"modules": record.modules, "adapter_scales": record.adapter_scales, "config": config}))
    return without_secrets((asdict(record) | {name.split()[-1]: value for name, value in record.task.items()})[key])
