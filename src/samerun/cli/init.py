"""`samerun init`."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from samerun import tasks
from samerun.cli import options
from samerun.config.words import translate
from samerun.errors import InputError, listing, suggest

_TEMPLATES = Path(__file__).with_name("templates")
_CUSTOM = tasks.TaskInfo(template=_TEMPLATES / "custom.yaml")


def init(
    task: Annotated[str, typer.Argument(metavar="TASK", help=f"One of {listing(tasks.BUILT_IN)}, custom.")],
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="CONFIG", parser=options.local_path, help="By default TASK.yaml."),
    ] = None,
) -> None:
    """Write a short config to start from, and for custom a task file beside it."""
    info = _CUSTOM if task == "custom" else tasks.info_of(task)
    if not info.template:
        known = [*(name for name in tasks.functions() if tasks.info_of(name).template), "custom"]
        hint = translate("task", task) or suggest(task, known)
        raise InputError(f"There is no task {task!r} to start from, only {listing(known)}.{hint}")
    out = out or Path(f"{task}.yaml")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"The output is {out}, but must be a file that ends in .yaml.")
    texts = {out: info.template.read_text(encoding="utf-8")}
    if task == "custom":
        code = out.with_name(f"{out.stem}_task.py")
        reference = json.dumps(f"{code.name}:make_task", ensure_ascii=False)
        texts[out] = texts[out].replace("custom_task.py:make_task", reference)
        texts[code] = (_TEMPLATES / "custom_task.txt").read_text(encoding="utf-8")
    if there := [str(path) for path in texts if os.path.lexists(path)]:
        raise InputError(f"{there[0]} exists, so nothing was written. Choose another name with --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}.") from None
    then = f"{info.before_training} Then" if info.before_training else "Now"
    print(f"Wrote {' and '.join(map(str, texts))}. {then} run:\n  samerun train {shlex.quote(str(out))}")
