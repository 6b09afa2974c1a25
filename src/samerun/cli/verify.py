"""`samerun verify`."""

import signal
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from samerun.cli import code, options
from samerun.config import FileConfig
from samerun.config.files import ConfigSource
from samerun.config.layout import ParallelDims
from samerun.distributed.launch import Launch
from samerun.errors import InputError, Stopped

if TYPE_CHECKING:
    from samerun.hooks import Hook
    from samerun.task import Task


def verify(
    config: options.ConfigFile,
    overrides: options.Overrides = None,
    layout: Annotated[
        list[str] | None, typer.Option(metavar="L", help="A layout to check, such as ddp=2. Repeat for more.")
    ] = None,
    micro: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, help="Another batch.micro to check. Repeat for more.")
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", min=2, help="How many steps each run takes.")] = 6,
) -> None:
    """Show that each layout, a resume on it, and each micro-batch size give one run, or name what differs and why."""
    if Launch.find().is_external:
        raise InputError("verify starts its own processes. Run it without torchrun or srun.")
    for text in layout or ():
        ConfigSource(config, options.with_layout(overrides, text)).load()
    # A factor that is auto is checked at 2, the least that splits anything.
    sized = [ParallelDims.parse(text, 2 * ParallelDims.parse(text).processes) for text in layout or ()]
    layouts = list(dict.fromkeys(map(str, sized)))
    source = ConfigSource(config, options.with_layout(overrides, "single"))
    settings = source.load()
    if not (layout or micro or (settings.batch.is_auto and settings.batch.size > 1)):
        raise InputError("There is nothing to check. Give --layout, as in --layout ddp=2, or --micro.")
    if odd := [size for size in micro or () if size not in settings.batch.micro_sizes()]:
        raise InputError(f"--micro is {odd[0]}, which does not divide batch.size {settings.batch.size}.")
    with source.locating_errors():
        code.check_references(settings, source)

        from samerun.tools.verify.procedure import Verification

        signal.signal(signal.SIGTERM, _stop)
        has_passed = Verification(settings, partial(_load, source), layouts, micro or (), steps).run()
    raise typer.Exit(0 if has_passed else 1)


def _load(source: ConfigSource, config: FileConfig) -> tuple["Task", FileConfig, list["Hook"]]:
    task, config = code.load_task(config, source)
    return task, config, code.load_hooks(config, source)


def _stop(number: int, _frame: object) -> None:
    raise Stopped(number)  # and so remove the temporary checkpoints
