"""`samerun samples`."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from samerun.cli import options
from samerun.cli.stored import StoredRun


def samples(
    run: options.Run,
    step: Annotated[int, typer.Option(metavar="N", help="The step, from 1. The run need not have reached it.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Where the task or its data is now, as in task_args.data=PATH."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with the whole texts.")] = False,
) -> None:
    """List a step's samples with their files, lines and text. It runs the task's code, but not the model."""
    from samerun.tools.samples import StoredData

    with redirect_stdout(sys.stderr):  # whatever the task prints must not spoil the result
        stored = StoredRun(run, overrides)
        found = StoredData(stored.history, stored.task).samples(step)
        described = [sample.as_json() for sample in found]
    if as_json:
        print(json.dumps({"step": step, "samples": described}))
        return
    for sample in found:
        origins = ("\n" + " " * len(f"{sample.name}  ")).join(map(str, sample.origins))
        print(f"{sample.name}  {origins}".rstrip())
