"""Reads settings as people spell them. A setting's type decides, so that the user's own text stays as it is."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from samerun.errors import InputError

_FLAGS = {"yes": True, "no": False, "on": True, "off": False, "true": True, "false": False}


def respelled(value: Any, annotation: Any) -> Any:
    """`yes` as true where the type is a boolean, and `BF16` as bf16 where it is a choice of words, at any depth."""
    kinds = list(_alternatives(annotation))
    if isinstance(value, str) and str not in kinds:
        words: dict[str, Any] = dict(_FLAGS) if bool in kinds else {}
        for kind in kinds:
            if get_origin(kind) is Literal:
                words |= {word.lower(): word for word in get_args(kind) if isinstance(word, str)}
        return value if value in words.values() else words.get(value.strip().lower(), value)
    return map_inside(value, annotation, respelled)


def with_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a library's options, which have no types to go by. It would take the text `no` for true."""
    return {key: respelled(value, bool) for key, value in options.items()}


def undotted(value: Any, annotation: Any) -> Any:
    """`batch.size: 8` as `batch: {size: 8}`. Keys that are the user's, such as file names, keep their dots."""
    if isinstance(value, dict) and section_in(annotation):
        dotted = {key: item for key, item in value.items() if "." in str(key) and all(str(key).split("."))}
        value = {key: item for key, item in value.items() if key not in dotted}
        for key, item in dotted.items():
            section, name = section_for(value, str(key))
            if name in section:
                raise InputError(f"{key} is set twice, with dots and inside its section. Keep one.")
            section[name] = item
    return map_inside(value, annotation, undotted)


def refuse_thousands(value: Any, annotation: Any, text: str) -> None:
    """A parser reads 1.000 in `text` as 1.0, which would pass for the whole number 1."""
    kinds = list(_alternatives(annotation))
    if type(value) is float and int in kinds and float not in kinds and 1 <= value < 1000:
        written = f"{value:g}.000"
        if re.search(rf"(?<![\w.]){re.escape(written)}(?![\w.])", text):
            raise ValueError(f"the point in {written} may mark thousands or decimals. Write {value:g}000 or {value:g}")
    map_inside(value, annotation, partial(refuse_thousands, text=text))


def section_for(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The section in which to set a dotted key, made if need be, and the key's name there."""
    *sections, name = key.split(".")
    for section in sections:
        inner = {} if settings.get(section) is None else settings[section]
        if not isinstance(inner, dict):
            raise InputError(f"{key} cannot be set, as {section} is no group of settings. Set {section} whole.")
        settings[section] = settings = dict(inner)  # a copy, as YAML may share it through an alias
    return settings, name


def map_inside(value: Any, annotation: Any, function: Any) -> Any:
    """A section, list or mapping in which each item is `function(item, its type)`."""
    if type(value) is dict and (section := section_in(annotation)):
        fields = section.model_fields
        return {k: function(item, fields[k].annotation) if k in fields else item for k, item in value.items()}
    for kind in _alternatives(annotation):
        if type(value) in (dict, list) and get_origin(kind) is type(value) and (inner := get_args(kind)):
            if isinstance(value, dict):
                return {key: function(item, inner[-1]) for key, item in value.items()}
            return [function(item, inner[-1]) for item in value]
    return value


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a type allows, as `Ema | None` allows `Ema`."""
    return next((k for k in _alternatives(annotation) if isinstance(k, type) and issubclass(k, BaseModel)), None)


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _alternatives(member)
    else:
        yield annotation
