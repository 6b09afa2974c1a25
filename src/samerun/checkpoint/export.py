"""Plain weights out of a run folder, tensor by tensor, with neither the task's code nor other processes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samerun.checkpoint.choice import average_of
from samerun.checkpoint.format import Checkpoint
from samerun.hf import pretrained
from samerun.hf.model_files import ModelFiles, replace_model
from samerun.storage.outputs import RUN_KEY, Output
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors

logger = logging.getLogger("samerun")


def tensors_of(checkpoints: Sequence[Checkpoint], ema: bool) -> dict[str, LazyTensor]:
    """A tied tensor is there under each of its names, so that a file of them loads strictly."""
    tensors = average_of(checkpoints, ema)
    for name, value in checkpoints[0].manifest["state"].items():
        if name.startswith("extra/") and isinstance(value, dict) and "$tensor" in value:
            tensors[name.removeprefix("extra/")] = checkpoints[0].stored(name)
        elif name.startswith("extra/"):
            logger.warning("%s is no tensor, so it is left out. Load with strict=False.", name.removeprefix("extra/"))
    return tensors


def export_file(
    tensors: Mapping[str, LazyTensor], steps: Sequence[int], out: Output, ema: bool, dtype: torch.dtype | None
) -> None:
    metadata = {"format": "pt", "samerun_steps": ",".join(map(str, steps)), "samerun_ema": str(ema).lower()}
    metadata |= {RUN_KEY: out.run_id} if out.run_id else {}
    with out.file() as partial:
        write_safetensors(partial, {name: as_dtype(tensor, dtype) for name, tensor in tensors.items()}, metadata)


def export_described(
    described: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    files: ModelFiles,
    out: Output,
    dtype: torch.dtype | None,
) -> None:
    """The folder of a Transformers model that a task of the user's has built, or one that was made in Python."""
    model = pretrained.skeleton_of(described)
    with out.folder(replace_model) as folder:
        files.write(folder)
        pretrained.write_model(model, tensors, dtype or pretrained.widest(tensors), folder, described["class"])
        if described["generation"]:
            (folder / "generation_config.json").write_text(described["generation"])
    if not files.contents:
        logger.warning("The folder has no tokenizer or processor, as only your task knows it. Save yours there too.")
