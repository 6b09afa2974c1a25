"""Temporary changes to the process's environment variables and warning filters."""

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
    """Ignore a warning. `catch_warnings` would also reset the record of which warnings were already shown once."""
    filters: Any = warnings.filters
    filters.insert(0, rule := ("ignore", pattern, category, None, 0))
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(rule)
