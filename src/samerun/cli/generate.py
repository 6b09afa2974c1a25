"""`samerun generate`."""

import pkgutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from samerun import tasks
from samerun.cli import options
from samerun.errors import InputError

if TYPE_CHECKING:
    from samerun.checkpoint.export import Contents
    from samerun.checkpoint.format import Checkpoint


def generate(
    run: options.Run,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A user's message, or else the start of a text.")],
    best: options.Best = False,
    step: options.Step = None,
    ema: Annotated[bool, typer.Option("--ema", help="Take the EMA in place of the weights.")] = False,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens to write.")] = 256,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A chat model's system prompt.")] = None,
) -> None:
    """Print a language model's greedy answer, through its chat template if it has one. It needs no data."""
    if not prompt.strip():
        raise InputError("The prompt is empty. Give a message or the start of a text, in quotes.")
    try:
        f"{system}{prompt}".encode()
    except UnicodeEncodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    if best and step is not None:
        raise InputError("Give only one of --best and --step.")

    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.store import retrying_if_vanished
    from samerun.distributed.cpu_group import CpuGroup

    choice = Choice(run, best, step)
    with redirect_stdout(sys.stderr):  # whatever a library prints must not pass for the answer
        text = retrying_if_vanished(
            lambda: _answer(choice.checkpoints(CpuGroup()), ema, prompt, system, max_new_tokens)
        )
    print(text)


def _answer(checkpoints: Sequence["Checkpoint"], ema: bool, prompt: str, system: str | None, most_tokens: int) -> str:
    from samerun.checkpoint.export import Contents, Export
    from samerun.hf.generating import Prompt

    contents = Contents.of(checkpoints, ema)
    if not contents.builder:
        return _own_answer(contents, prompt, system, most_tokens)
    encoded = Prompt.of(prompt, system, contents.builder.source)  # first, as the export may take minutes
    # Through an export, so that the answer is that of the model which would be served.
    with tempfile.TemporaryDirectory(prefix="samerun-generate-") as folder:
        Export(out=Path(folder, "model"), ema=ema).write(contents)
        return encoded.answer(Path(folder, "model"), most_tokens)


def _own_answer(contents: "Contents", prompt: str, system: str | None, most_tokens: int) -> str:
    settings = contents.header["settings"]
    if not (function := tasks.info_of(settings.get("task")).answer):
        this = f"this run's task is {settings['task']}" if "task" in settings else "this run was started from Python"
        raise InputError(
            f"generate is for the built-in task of language models, but {this}.\n"
            "Write its weights with `samerun export`, and load them in Python."
        )
    if system is not None:
        raise InputError("--system needs a chat template, and this model has none. Put it into the prompt.")
    return str(pkgutil.resolve_name(function)(settings["task_args"], contents.tensors, prompt, most_tokens))
