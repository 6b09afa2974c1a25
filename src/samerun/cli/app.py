"""Puts the subcommands together, and turns an error into a message and an exit code."""

import logging
import sys
from typing import Annotated

import typer

import samerun
from samerun.cli.demo import demo
from samerun.cli.diff import diff
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from samerun.cli.generate import generate
from samerun.cli.init import init
from samerun.cli.plan import plan
from samerun.cli.replay import replay
from samerun.cli.report import report
from samerun.cli.samples import samples
from samerun.cli.schema import schema
from samerun.cli.train import train
from samerun.cli.verify import verify
from samerun.distributed.launch import Launch
from samerun.errors import out_of_memory
from samerun.internals.releases import naming_missing_names
from samerun.log.printing import forgiving

app = typer.Typer(
    help="Train PyTorch models with the same result on any layout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command()(init)
app.command()(train)
app.command("eval")(evaluate)
app.command()(export)
app.command()(generate)
app.command()(verify)
app.command()(plan)
app.command()(report)
app.command()(samples)
app.command()(replay)
app.command()(diff)
app.command()(schema)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"samerun {samerun.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None: ...


def run() -> None:
    if sys.argv[1:2] in (["train"], ["demo"]):  # what the others print is their result
        sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
    _show_notes()
    try:
        with naming_missing_names():
            app(prog_name="samerun")
    except samerun.SamerunError as error:
        # Under another launcher every rank meets the same bad input, and one message is enough.
        if not (isinstance(error, samerun.InputError) and _another_rank_has_reported()):
            print(error, file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
    except (MemoryError, RuntimeError) as error:
        if message := out_of_memory(error):
            sys.exit(message)
        raise


def _show_notes() -> None:
    """Such as what a task downloads, or leaves out of its data. Every rank finds the same, so only the first tells."""
    logger = logging.getLogger("samerun")
    logger.setLevel(logging.INFO)
    logger.addFilter(_is_shown)
    if logging.lastResort:  # which prints unless the task sets up logging of its own
        logging.lastResort.setLevel(logging.INFO)


def _is_shown(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or Launch.find().rank == 0


def _another_rank_has_reported() -> bool:
    dist = sys.modules.get("torch.distributed")
    try:
        if dist is None or not dist.is_initialized():
            launch = Launch.find()
            return (launch.rank if launch.local_rank is None else launch.local_rank) != 0
        return dist.group.WORLD.get_group_store().add("samerun/bad-input", 1) > 1
    except (RuntimeError, samerun.InputError):
        return False
