"""Changes to the whole process that last only as long as they are needed."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def ignoring(pattern: Any, category: type[Warning]) -> Iterator[None]:
    """Unlike `catch_warnings`, it does not make each warning that is shown once appear again after every use."""
    filters: Any = warnings.filters
    filters.insert(0, rule := ("ignore", pattern, category, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(rule)
