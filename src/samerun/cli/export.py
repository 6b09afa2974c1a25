"""`samerun export`."""

from pathlib import Path
from typing import Annotated

import typer

from samerun.cli import options


def export(
    run: options.Run,
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
    best: options.Best = False,
    step: options.Step = None,
    average: options.Average = None,
    ema: Annotated[bool, typer.Option("--ema", help="Write the EMA in place of the weights.")] = False,
) -> None:
    """Write a checkpoint's weights under the model's own names. The task's code is not needed."""
    from samerun.checkpoint import export as exporting

    paths = exporting.choose(run, best, step, average)
    exporting.export(paths, out, ema)
    print(f"Wrote {out} from {', '.join(path.name for path in paths)}.")
