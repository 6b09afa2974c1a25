"""`samerun export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from samerun import tasks
from samerun.cli import options
from samerun.errors import InputError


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
        Literal["bf16", "fp16", "fp32"] | None, typer.Option(help="Round or widen the weights to this type.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter, as a folder for peft.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model at OUT that is no earlier export of this run.")
    ] = False,
) -> None:
    """Write a checkpoint's weights under the model's own names. The task's code is not needed."""
    import torch

    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.export import export_weights
    from samerun.checkpoint.store import retrying_if_vanished
    from samerun.distributed.cpu_group import CpuGroup

    choice = Choice(run, best, step, average)
    kind = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, None: None}[dtype]
    if out.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".onnx", ".gguf"):
        raise InputError(f"The output is {out}, but must be a file that ends in .safetensors, or a folder.")

    def write() -> str:
        checkpoints = choice.checkpoints(CpuGroup())
        has_model = tasks.info_of(checkpoints[0].manifest["settings"].get("task")).has_hugging_face_model
        export_weights(
            checkpoints,
            out,
            ema=ema,
            dtype=kind,
            adapter=adapter,
            overwrite=overwrite,
            has_hugging_face_model=has_model,
        )
        return ", ".join(checkpoint.path.name for checkpoint in checkpoints)

    print(f"Wrote {out} from {retrying_if_vanished(write)}.")
