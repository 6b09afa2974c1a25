"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from samerun.paths import is_url, reachable


def path_or_url(text: str) -> Path:
    try:
        return reachable(text)
    except ValueError as error:
        raise typer.BadParameter(f"it {error}") from None


def local_path(text: str) -> Path:
    if is_url(text):
        raise typer.BadParameter(f"it is {text}, but must be a local path. Copy the result there afterwards.")
    return Path(text)


ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A .yaml, .toml or .json file of settings.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, as in optimizer.lr=1e-4."),
]
Layout = Annotated[str | None, typer.Option(help="Where to compute: single, or factors such as ddp=2.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", parser=path_or_url, help="A run folder, or its URL.")]
Best = Annotated[bool, typer.Option("--best", help="Take the best checkpoint, by the run's checkpoint.best.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="Take the checkpoint of this step.")]
Average = Annotated[
    int | None, typer.Option(metavar="K", min=1, help="Average the best K checkpoints, or else the newest K.")
]


def with_layout(overrides: list[str] | None, layout: str | None) -> list[str]:
    return [*(overrides or []), *([] if layout is None else [f"layout={layout}"])]
