"""`samerun replay`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from samerun.cli import options
from samerun.cli.stored import StoredRun
from samerun.engine.local_ranks import run_on_ranks


def replay(
    run: options.Run,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="The step to compute again.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Where the code or data is now, as in task_args.data=a.jsonl."),
    ] = None,
    layout: options.Layout = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every sample and parameter.")] = False,
) -> None:
    """Compute a step again, and say what happened in it. It runs the task's code, and writes nothing to the run."""
    stored = StoredRun(run, overrides, layout)
    config = stored.config(stored.history.at(step))
    run_on_ranks(config.layout, partial(_replay, stored, step, as_json))


def _replay(stored: StoredRun, step: int, as_json: bool) -> None:
    from samerun.engine.replay import account
    from samerun.engine.replay.rerun import Rerun
    from samerun.engine.replay.text import text_of
    from samerun.engine.runtime import Runtime
    from samerun.engine.trainer import trainer_for

    with redirect_stdout(sys.stderr):  # whatever the task prints must not spoil the JSON
        world = Runtime.join(stored.config(stored.history.at(step))).world
        history = world.cpu_group.on_first(lambda: stored.history)  # the run may be training
        found = account.replay(Rerun(history, stored.load, trainer_for, world), step)
    found = replace(found, moved=stored.moved())
    if world.rank == 0:
        print(json.dumps(found.as_json()) if as_json else text_of(found), flush=True)
