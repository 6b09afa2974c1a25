"""`samerun report`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from samerun.cli import options
from samerun.errors import InputError, missing_extra


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", parser=options.path_or_url, help="Run folders, or their URLs.")
    ],
    out: Annotated[
        Path, typer.Option("-o", "--out", metavar="OUT.html", parser=options.local_path, help="The page to write.")
    ],
) -> None:
    """Draw the curves of one or more runs on one page that needs no network."""
    if find_spec("matplotlib") is None:
        raise missing_extra("plots", "samerun report")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output is {out}, but must be a file that ends in .html.")
    from samerun.storage import disk
    from samerun.tools.report.curves import Run
    from samerun.tools.report.page import render

    names = [run.resolve().name for run in runs]
    page = render(
        [Run.read(run, name if names.count(name) == 1 else str(run)) for run, name in zip(runs, names, strict=True)]
    )
    with disk.writing(out):
        if out.is_file() and b"<title>samerun report</title>" not in out.read_bytes():
            raise InputError(
                f"The output is {out}, which exists and is no earlier report. Remove it, or choose another."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(out) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {out}.")
