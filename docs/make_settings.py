"""Writes reference/settings.md from the schema: `python docs/make_settings.py`."""

import json
import re
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from samerun.config import FileConfig
from samerun.config.messages import settings

PAGE = Path(__file__).parent / "reference" / "settings.md"
_LISTS = re.compile(r"^(optimizer\.groups|teachers)\.")

_INTRODUCTION = """\
<!-- Written by make_settings.py from src/samerun/config/. -->
# Settings

These are the keys of a [config file](commands.md#config-files), and the keywords of `samerun.Config`, which takes each
section as a dict. `task`, `task_args` and `hooks` are for files only. An unknown key is an error. So is a pattern that
matches nothing, and a setting that would have no effect, those of `parallel` aside.

A **duration** is a number and a unit: `steps`, `epochs`, `samples`, `tokens` or `intervals`. Letter case and the plural
do not matter, and `k`, `M`, `B` and `T` multiply, as in `2M samples`. It is rounded up to whole steps, so
`every: 1 epoch` means every ceil(samples / `batch.size`) steps. Warm-ups and periods may be a fraction of the run, as
in `5%`. `stop_after`, `checkpoint.every` and `parallel.timeout` take `seconds`, `minutes`, `hours` and `days`.

A **pattern** is shell-style, and matches whole parameter names: `*pos_embed*`.

| Key | Default | Meaning |
|---|---|---|
"""


def render() -> str:
    fields = [(_LISTS.sub(r"\1[].", key), field) for key, field in settings(FileConfig) if field.description]
    order = ["task", "task_args", "hooks", *FileConfig.model_fields]
    fields.sort(key=lambda entry: order.index(entry[0].partition(".")[0].removesuffix("[]")))
    return _INTRODUCTION + "".join(f"| `{key}` | {_default(field)} | {_meaning(field)} |\n" for key, field in fields)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if isinstance(value, BaseModel) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(field: FieldInfo) -> str:
    kinds = field.annotation, *typing.get_args(field.annotation)
    choices = [
        choice for kind in kinds if typing.get_origin(kind) is typing.Literal for choice in typing.get_args(kind)
    ]
    text = " ".join((field.description or "").split()).replace("<", "&lt;")
    return text + (f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices[1:] else "")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
