"""What the name of a metric tells."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

Mode = Literal["min", "max"]

_BUILT_IN_ACCURACY = re.compile(r"(.*/)?(top1|top5|accuracy)")


def mode_of(metric: str) -> Mode | None:
    """What the metric's name tells, or None if the user has to say."""
    if metric.endswith("loss"):
        return "min"
    return "max" if _BUILT_IN_ACCURACY.fullmatch(metric) else None


def is_misspelt(metric: str, logged: Iterable[str]) -> bool:
    """Whether it nearly is a name that is logged. val/top5 beside val/top1 may be one that a hook logs less often."""
    name = metric.rpartition("/")[2].lower()
    others = [other.rpartition("/")[2].lower() for other in logged]
    alike = [other for other in others if re.findall(r"\d+", other) == re.findall(r"\d+", name)]
    return bool(difflib.get_close_matches(name, alike, cutoff=0.75))
