"""The result of `samerun diff`, as text and as JSON."""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from samerun.checkpoint.history import History
from samerun.log.drift import Gap
from samerun.paths import without_secrets
from samerun.tools.diff import inputs, logs

_HEADINGS = {True: "What can change the result:", False: "What changes only the rounding:"}


@dataclass(frozen=True)
class Account:
    histories: tuple[History, History]
    differences: list[inputs.Difference]
    logs: logs.Comparison

    @classmethod
    def of(cls, first: Path, second: Path) -> Self:
        histories = History.of(first), History.of(second)
        spans = inputs.spans(histories)
        return cls(histories, inputs.differences(spans), logs.compare(histories, spans))

    def as_json(self) -> dict[str, Any]:
        gap = self.logs.gap
        return {
            # A setting or a sum over the data may be infinite, for which JSON has no number.
            "differences": json.loads(json.dumps([*map(asdict, self.differences)]), parse_constant=str),
            "first_step": gap and gap.step,
            "first_gap": gap and {"name": gap.name, "values": [gap.value, gap.other]},
            "bit_for_bit": self.logs.is_promised,
            "blind_from": self.logs.drift.blind_from,
            "compared_steps": self.logs.compared_steps,
            "last_steps": self.logs.last_steps,
        }

    def __str__(self) -> str:
        title = " against ".join(_name(history) for history in self.histories)
        return "\n".join([title, "", *self._inputs(), "", *self._logs()])

    def _inputs(self) -> Iterator[str]:
        if not any(difference.shapes_result for difference in self.differences):
            yield "No setting or data that can change the result differs. The code itself is not compared."
        for shapes_result, heading in _HEADINGS.items():
            if own := [_line(one) for one in self.differences if one.shapes_result is shapes_result]:
                yield from (heading, *own)
        for history in self.histories:
            if unknown := [stretch.until for stretch in history.stretches if not stretch.is_known]:
                yield f"Up to step {unknown[-1]}, {_name(history)} had other settings, which its release did not keep."

    def _logs(self) -> Iterator[str]:
        found, drift = self.logs, self.logs.drift
        steps = f"the {found.compared_steps:,} step{'s' * (found.compared_steps != 1)} that both have"
        if found.last_steps[0] != found.last_steps[1]:
            yield "The logs end at steps {} and {}.".format(*found.last_steps)
        if found.gap:
            yield f"The logs first differ at step {found.gap.step}: {found.gap.name} is {found.gap.numbers}."
            if not drift.first_beyond:
                yield "These two runs compute to the same bits, so any gap has a cause, however small."
            elif found.gap.name.endswith("loss") and not found.is_promised and _is_small(found.gap):
                yield "Rarely, rounding does that too, by tipping a choice in the model such as a top-k or an argmin."
            yield from self._way_on(found.gap.step)
        elif not found.compared_steps:
            yield "The logs have no step in common."
        elif not drift.first_unequal:
            yield f"The logs have the same bits in {steps}."
        elif drift.blind_from:
            yield f"Before step {drift.blind_from}, the logs differ by no more than rounding."
            yield f"From there on this comparison is blind, as the runs are too far apart: {drift.blinded_by}."
        else:
            yield f"In {steps}, the logs differ by no more than rounding."
            if not found.is_promised:
                percent = 100 * math.expm1(drift.allowed)
                yield f"At the end, a gap of up to {float(f'{percent:.1g}'):g}% in the loss would pass for rounding."

    def _way_on(self, step: int) -> Iterator[str]:
        if step == 0:
            yield "That is before any training, so look at the initial weights, the validation data and the loss."
            return
        yield "To see what happened in that step:"
        for history in self.histories:
            if "task" in history.stretches[-1].settings:
                yield f"  samerun replay {shlex.quote(_name(history))} --step {step}"
            else:
                yield f"  trainer.replay({step}), with the Trainer that made {_name(history)}"


def _is_small(gap: Gap) -> bool:
    return gap.value is not None and gap.other is not None and math.isclose(gap.value, gap.other, rel_tol=0.01)


def _name(history: History) -> str:
    return without_secrets(str(history.run_dir))


def _line(difference: inputs.Difference) -> str:
    first, last = difference.from_step, difference.to_step
    when = f", in steps {first} to {last}" if last else f", from step {first}" * (first > 1)
    shown = ("not set" if value is None else json.dumps(value, ensure_ascii=False) for value in difference.values)
    return f"  {difference.key}: {difference.summary or ' against '.join(shown)}{when}"
