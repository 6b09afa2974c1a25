"""`samerun export`."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from samerun import tasks
from samerun.cli import options
from samerun.errors import InputError

logger = logging.getLogger("samerun")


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

    from samerun.checkpoint import export as exporting
    from samerun.checkpoint import model_copy
    from samerun.checkpoint.choice import Choice
    from samerun.checkpoint.record import Record
    from samerun.checkpoint.store import beside_training
    from samerun.distributed.cpu_group import CpuGroup
    from samerun.hf.building import Builder
    from samerun.hf.export import write_folder
    from samerun.storage.outputs import Output

    choice, is_file = Choice(run, best, step, average), out.suffix.lower() == ".safetensors"
    kind = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, None: None}[dtype]
    if out.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".onnx", ".gguf"):
        raise InputError(f"The output is {out}, but must be a file that ends in .safetensors, or a folder.")

    def write() -> str:
        checkpoints = choice.checkpoints(CpuGroup())
        manifest, tensors = checkpoints[0].manifest, exporting.tensors_of(checkpoints, ema)
        record = Record.of(manifest)
        output = Output(out, record.run_id, overwrite)
        settings = manifest["settings"]
        task_args = settings["task_args"] if tasks.info_of(settings.get("task")).has_hugging_face_model else {}
        if adapter and is_file:
            raise InputError(f"--adapter writes a folder, but {out} is the name of a file. Leave out its extension.")
        if adapter and not task_args.get("lora"):
            raise InputError("--adapter writes a folder, from a run of a Hugging Face model with task_args.lora.")
        if is_file:
            exporting.export_file(tensors, [checkpoint.step for checkpoint in checkpoints], output, ema, kind)
            if task_args.get("lora"):
                logger.warning("The adapters are not merged in a file. Name a folder for a plain model.")
        elif task_args.get("model"):
            with model_copy.read(record, checkpoints[0].run_dir).in_use():
                check, has_init = partial(model_copy.require_unchanged, record), settings["init"]["path"]
                write_folder(Builder.of(task_args), tensors, output, kind, adapter, check, bool(has_init))
        elif "transformers" in manifest:
            files = model_copy.read(record, checkpoints[0].run_dir)
            exporting.export_described(manifest["transformers"], tensors, files, output, kind)
        else:
            raise InputError(
                f"The output is {out}, but must be a file that ends in .safetensors. "
                "Only a Transformers model is exported to a folder."
            )
        return ", ".join(checkpoint.path.name for checkpoint in checkpoints)

    print(f"Wrote {out} from {beside_training(write)}.")
