"""Plain weights out of a run folder, tensor by tensor, with neither the task's code nor other processes."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from samerun.checkpoint import model_copy
from samerun.checkpoint.choice import average_of
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.errors import InputError
from samerun.hf.building import Builder
from samerun.hf.export import write_folder
from samerun.hf.model_files import replace_model
from samerun.hf.own_export import write_described
from samerun.storage.outputs import RUN_KEY, Output
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors

logger = logging.getLogger("samerun")


def export_weights(
    checkpoints: Sequence[Checkpoint],
    out: Path,
    *,
    ema: bool,
    dtype: torch.dtype | None,
    adapter: bool,
    overwrite: bool,
    has_hugging_face_model: bool,
) -> None:
    """Write their average to a .safetensors file or a folder. The last argument is that of the run's `TaskInfo`."""
    first, tensors = checkpoints[0], _tensors_of(checkpoints, ema)
    record, settings = Record.of(first.manifest), first.manifest["settings"]
    task_args = settings["task_args"] if has_hugging_face_model else {}
    output, is_file = Output(out, record.run_id, overwrite), out.suffix.lower() == ".safetensors"
    if adapter and is_file:
        raise InputError(f"--adapter writes a folder, but {out} is the name of a file. Leave out its extension.")
    described = first.manifest.get("transformers")
    has_adapter = task_args.get("lora") or "peft" in (described or ())
    if adapter and not has_adapter:
        raise InputError("--adapter writes a folder, from a run of a Transformers model with task_args.lora or peft.")
    if is_file:
        steps = ",".join(str(checkpoint.step) for checkpoint in checkpoints)
        metadata = {"format": "pt", "samerun_steps": steps, "samerun_ema": str(ema).lower(), RUN_KEY: record.run_id}
        with output.file() as file:
            write_safetensors(file, {name: as_dtype(tensor, dtype) for name, tensor in tensors.items()}, metadata)
        if has_adapter:
            logger.warning("The adapters are not merged in a file. Name a folder for a plain model.")
    elif task_args.get("model"):
        with model_copy.read(record, first.run_dir).in_use():
            check, has_init = partial(model_copy.require_unchanged, record), settings["init"]["path"]
            builder = Builder.of(task_args, has_old_defaults=settings.get("defaults", "v0.1") == "v0.1")
            write_folder(builder, tensors, output, dtype, adapter, check, bool(has_init))
    elif described:  # built by the user's task, or in Python
        files = model_copy.read(record, first.run_dir) if record.model_files else None
        with output.folder(replace_model) as folder:
            write_described(described, tensors, files, dtype, adapter, folder)
    else:
        raise InputError(
            f"The output is {out}, but must be a file that ends in .safetensors. "
            "Only a Transformers model is exported to a folder."
        )


def _tensors_of(checkpoints: Sequence[Checkpoint], ema: bool) -> dict[str, LazyTensor]:
    """A tied tensor is there under each of its names, so that a file of them loads strictly."""
    tensors = average_of(checkpoints, ema)
    for name, value in checkpoints[0].manifest["state"].items():
        if name.startswith("extra/") and isinstance(value, dict) and "$tensor" in value:
            tensors[name.removeprefix("extra/")] = checkpoints[0].lazy(name)
        elif name.startswith("extra/"):
            logger.warning("%s is no tensor, so it is left out. Load with strict=False.", name.removeprefix("extra/"))
    return tensors
