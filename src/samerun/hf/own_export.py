"""The folder of a Transformers or peft model that a user's own task has built, from what its checkpoint describes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from samerun.hf import pretrained, processors, wrapped
from samerun.hf.describing import skeleton_of
from samerun.hf.model_files import ModelFiles
from samerun.tensors.lazy import LazyTensor

logger = logging.getLogger("samerun")


def write_described(
    described: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    files: ModelFiles | None,
    dtype: torch.dtype | None,
    adapter: bool,
    folder: Path,
) -> None:
    """`files` are those that the run has kept, or None if it has kept none."""
    if files := files or processors.files_of_origin(described, may_download=True):
        files.write(folder)
    if adapter:
        wrapped.write_adapter(described, tensors, dtype, folder)
        return
    model, dtype = skeleton_of(described), dtype or pretrained.widest(tensors)
    if "peft" in described:
        tensors = wrapped.merged(described, tensors, model)
    pretrained.write_model(model, tensors, dtype, folder, described["class"])
    if described["generation"]:
        (folder / "generation_config.json").write_text(described["generation"])
    if processors.forbid_made_up_tokenizer(model, folder) or not (files and files.contents):
        logger.warning(
            "The folder has no tokenizer or processor, so pipeline cannot load it. Save yours there with "
            "save_pretrained, and give it as Task.processor to later runs."
        )
