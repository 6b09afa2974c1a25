"""The table, printed a row at a time as the trials finish, and the findings under it."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from samerun.tools.verify.tolerance import Baseline
from samerun.tools.verify.trace import Difference, Key, Kind

_COLUMNS = {
    "weights": (Kind.WEIGHT, Kind.BUFFER, Kind.EMA, Kind.SCHEDULE),
    "loss": (Kind.SAMPLES, Kind.LOSS, Kind.METRIC),
    "gradients": (Kind.GRADIENT, Kind.GRADIENT_NORM),
    "evaluation": (Kind.EVALUATION,),
}
_CELL_WIDTH, _TEXT_WIDTH = 16, 100


class Report:
    def __init__(self, layouts: Sequence[str], has_micros: bool = False) -> None:
        self.faulty: set[str] = set()
        """The layouts that have failed a check."""
        self._label_width = max(map(len, ["opposite order", *layouts])) + 2
        self._notes: list[str] = []
        self._findings: list[str] = []
        self._has_exceptions, self._has_micros = False, has_micros

    def say(self, text: str = "") -> None:
        print(_wrap(text), flush=True)

    def start_table(self, baseline: Baseline) -> None:
        """With what was measured."""
        if tolerance := baseline.tolerance:
            rounding = tolerance.rounding
            self.say(
                f"Each value may be off by {rounding.margin} times what rounding was measured to do to it, or the "
                f"floor for {rounding.dtype}, the narrowest type computed in: {rounding.floor:.1e} of a gradient or a "
                "loss, and of a weight's change. A cell shows the largest in its column."
            )
        else:
            self.say("With exact: true, each layout must give the bits of one process.")
        self.say()
        self.row("", [*_COLUMNS, "resume"])
        if not tolerance:
            self.row("tolerance", ["same bits"] * (len(_COLUMNS) + 1))
            return
        self.row("opposite order", _sizes({difference.key: difference.gap for difference in baseline.opposite}))
        self.row("tolerance", [*_sizes(tolerance.allowed), "same bits" if baseline.trial.repeats_bits else "likewise"])
        if baseline.order_matters:
            self.note("The order of micro-batches changes more than rounding can, so only the floor is used.")

    def row(self, label: str, cells: Iterable[str]) -> None:
        row = label.ljust(self._label_width) + "".join(cell.ljust(_CELL_WIDTH) for cell in cells)
        print(row.rstrip(), flush=True)

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def exception(self, reason: str) -> None:
        self._has_exceptions = True
        self.note(f"(*) {reason}")

    def fault(self, layout: str, title: str, lines: Iterable[str], verbatim: str = "") -> None:
        self.faulty.add(layout)
        body = [*(_wrap(line, "  ", "  ") for line in lines), textwrap.indent(verbatim, "  ")]
        self._findings.append("\n".join([title, *filter(None, body)]))

    def finish(self) -> None:
        notes = "\n".join(_wrap(note, "Note: ", "  ") for note in self._notes)
        passed = "Passed: each layout and its resume give the single-process run"
        passed = "Passed: each row gives the single-process run" if self._has_micros else passed
        verdict = f"{passed}{', but for what is marked *' * self._has_exceptions}." if not self.faulty else "Failed."
        print("\n\n".join(filter(None, [notes, *self._findings, verdict])), flush=True)


def _sizes(values: Mapping[Key, float]) -> list[str]:
    """The largest in each column."""
    columns = ([v for key, v in values.items() if key.kind in kinds and v < math.inf] for kinds in _COLUMNS.values())
    return [_number(max(column)) if column else "-" for column in columns]


def verdicts(checked: list[Difference], excepted: list[Difference]) -> list[str]:
    cells = []
    for kinds in _COLUMNS.values():
        column = [d for d in checked if d.key.kind in kinds and d.allowed != math.inf]
        gaps = [difference.gap for difference in column if difference.key.kind is not Kind.SAMPLES]
        is_excepted = any(difference.key.kind in kinds for difference in excepted)
        if any(difference.is_fault for difference in column):
            cells.append(f"FAULT {_number(max(gaps, default=math.inf))}")
        elif any(difference.key.step and difference.key.kind is not Kind.SAMPLES for difference in column):
            cells.append(f"ok {_number(max(gaps))}" + "*" * is_excepted)
        else:
            cells.append("exception*" if is_excepted else "-")
    return cells


def _number(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text, _TEXT_WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
