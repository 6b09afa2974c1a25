"""Checks of a task's arguments. Each error names its key in `task_args`, so that the config's line can be shown."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from samerun.errors import InputError, listing, suggest
from samerun.paths import without_secrets


def bad_argument(name: str, problem: str) -> InputError:
    return InputError(f"{name} {problem}", f"task_args.{name}")


def check_whole_numbers(most: int | None = None, **arguments: object) -> None:
    for name, value in arguments.items():
        if type(value) is not int or not 1 <= value <= (most or value):
            limit = f" to {most:,}" if most else ""
            raise bad_argument(name, f"is {value!r}. Set it to a whole number from 1{limit}.")


def check_fractions(**arguments: float) -> None:
    for name, value in arguments.items():
        if not 0 <= value < 1:
            raise bad_argument(name, f"is {value}. Set it to a fraction from 0 to below 1, such as 0.1.")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        *others, last = filter(None, choices)
        raise bad_argument(name, f"is {value!r}. Set it to {listing(others)} or {last}.")


def check_keys(
    name: str, keys: Mapping[str, Any], known: Collection[str], hints: Mapping[str, str] | None = None
) -> None:
    """Of an argument that is a dict. `hints` complete the error for keys that are known to be mistakes."""
    if not isinstance(keys, Mapping):
        raise bad_argument(name, f"is a {type(keys).__name__}. Give a dict, which takes {listing(known, 60)}.")
    for key in keys:
        if key not in known:
            unknown = f"is no setting.{suggest(key, known) or f' It takes {listing(known, 60)}.'}"
            raise bad_argument(f"{name}.{key}", (hints or {}).get(key, unknown))


def refuse_urls(**arguments: object) -> None:
    """Also one whose slashes a `Path` has merged."""
    for name, value in arguments.items():
        if url := re.fullmatch(r"([a-z][a-z\d+:]+):/+(.*)", str(value), re.IGNORECASE):
            shown = without_secrets(f"{url[1]}://{url[2]}")
            raise bad_argument(
                name, f"is {shown}, but this task reads no URLs. Download or mount it, and give the path."
            )


def given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def refuse(names: Iterable[str], reason: str) -> None:
    """Raises for the first, if there is any."""
    for name in names:
        raise bad_argument(name, reason)
