"""`samerun export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from samerun.cli import options


def export(
    run: options.Run,
    out: Annotated[
        Path,
        typer.Argument(
            metavar="OUT", parser=options.local_path, help="A .safetensors file or, for a Hugging Face model, a folder."
        ),
    ],
    best: options.Best = False,
    step: options.Step = None,
    average: options.Average = None,
    ema: Annotated[bool, typer.Option("--ema", help="Write the EMA in place of the weights.")] = False,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="Round or widen the weights to this type.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter, as a folder for peft.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model at OUT that is no earlier export of this run.")
    ] = False,
) -> None:
    """Write a checkpoint's weights under the model's own names. The task's code is not needed."""
    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.export import DTYPES, Contents, Export
    from samerun.checkpoint.store import retrying_if_vanished
    from samerun.distributed.cpu_group import CpuGroup

    choice = Choice(run, best, step, average)
    wanted = Export(out=out, ema=ema, dtype=DTYPES[dtype] if dtype else None, adapter=adapter, overwrite=overwrite)

    def write() -> str:
        checkpoints = choice.checkpoints(CpuGroup())
        wanted.write(Contents.of(checkpoints, ema))
        return ", ".join(checkpoint.path.name for checkpoint in checkpoints)

    print(f"Wrote {out} from {retrying_if_vanished(write)}.")
