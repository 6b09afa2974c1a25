"""The base of every group of settings, and the types of their values."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainSerializer,
    StrictBool,
    WrapValidator,
    model_validator,
)

from samerun.config.duration import SECONDS, WORK_UNITS, Duration, plural, two_readings
from samerun.config.spelling import respelled, with_flags
from samerun.paths import is_url, reachable


class Section(BaseModel):
    """A validator's ValueError completes a sentence that starts with the key it is about."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="wrap")
    @classmethod
    def _respell(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """It wraps the other validators, so that they see each value in one spelling."""
        return validate(respelled(given, cls))

    def updated(self, **changes: Any) -> Self:
        """A copy with these values, which are not checked. A dict for a section changes only the keys that it has."""
        for name, value in changes.items():
            if isinstance(value, dict) and isinstance(section := getattr(self, name), Section):
                changes[name] = section.updated(**value)
        return self.model_copy(update=changes)

    def refuse_unused(self, keys: tuple[str, ...], because: str) -> None:
        """Refuse any of `keys` that is off its default.

        The value decides, not whether the key was written, since a run's config.yaml spells out every key.
        """
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise Unused(key, f"has no effect {because}. Remove it.")


class Conflict(ValueError):
    """A section's complaint about one of its keys, given the others."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Unused(Conflict):
    """The key would do nothing."""


def _numeric(value: object) -> object:
    if isinstance(value, str | bool):
        raise ValueError(f"is {value!r}, but must be a number.")
    return value


def _duration(*units: str, zero: bool = False) -> Callable[[object], str]:
    def check(value: object) -> str:
        if not isinstance(value, str):
            example = f"{value if type(value) in (int, float) else 100} {units[0]}s"
            if "%" in units and isinstance(value, float) and 0 < value < 1:
                example = f"{value * 100:g}%"
            raise ValueError(f'is {value!r}, which has no unit. Give one, as in "{example}".')
        duration = Duration.parse(value)
        if duration.unit not in units:
            raise ValueError(f"is {value!r}, but its unit must be one of {', '.join(plural(units))}.")
        if readings := two_readings(value):
            either = " or ".join(f'"{reading}"' for reading in readings)
            raise ValueError(f"is {value!r}, in which the point may mark thousands or decimals. Write {either}.")
        if not (duration.amount or zero):
            raise ValueError(f"is {value!r}, but must be longer than zero.")
        return value

    return check


def _non_empty(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty. Give it a value, or remove it.")
    return value


def _path_or_url(value: object, as_local_path: Callable[[object], Path]) -> Path:
    if is_url(value):
        return reachable(cast(str | Path, value))  # a parsed URL's text lacks its password
    return as_local_path(_non_empty(value) if type(value) is str else value)


def at_most(limit: int) -> AfterValidator:
    """For a size where a typo would exhaust the memory before any error could be shown."""

    def check(value: int) -> int:
        if value > limit:
            raise ValueError(f"is {value:,}, but samerun's limit is {limit:,}. Lower it.")
        return value

    return AfterValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Flag = StrictBool
Name = Annotated[str, AfterValidator(_non_empty)]
Names = Annotated[list[Name], BeforeValidator(_as_list)]
Arguments = dict[str, Any]
Options = Annotated[Arguments, AfterValidator(with_flags)]
Mode = Literal["min", "max"]
Defaults = Literal["v0.1", "v0.2"]
Location = Annotated[
    Path, WrapValidator(_path_or_url), PlainSerializer(lambda path, info: str(path) if info.mode == "json" else path)
]

Whole = Annotated[int, Field(ge=0), BeforeValidator(_numeric)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_numeric)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_numeric)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_numeric)]
Decay = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_numeric)]

Interval = Annotated[str, BeforeValidator(_duration(*WORK_UNITS))]
Length = Annotated[str, BeforeValidator(_duration(*WORK_UNITS, "interval"))]
Cadence = Annotated[str, BeforeValidator(_duration(*WORK_UNITS, "interval", "%"))]
Warmup = Annotated[str, BeforeValidator(_duration(*WORK_UNITS, "interval", "%", zero=True))]
CadenceOrTime = Annotated[str, BeforeValidator(_duration(*WORK_UNITS, "interval", "%", *SECONDS))]
Time = Annotated[str, BeforeValidator(_duration(*SECONDS))]
