"""Which way a metric is better."""

import re
from typing import Literal

Mode = Literal["min", "max"]

_BUILT_IN_ACCURACY = re.compile(r"(.*/)?(top1|top5|accuracy)")


def mode_of(metric: str) -> Mode | None:
    """What the metric's name tells, or None if the user has to say."""
    if metric.endswith("loss"):
        return "min"
    return "max" if _BUILT_IN_ACCURACY.fullmatch(metric) else None
