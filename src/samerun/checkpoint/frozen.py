"""Frozen tensors are stored once for a run, in files that are named after their content.

On a file system each checkpoint has a hard link to them, and so is complete by itself. An object store has no links, so
its checkpoints point into one shared folder.
"""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun.checkpoint.format import Checkpoint
from samerun.distributed.cpu_group import CpuGroup
from samerun.model.weights import Weights
from samerun.storage import disk, storage_of
from samerun.storage.run_folder import SHARED
from samerun.tensors.shards import region

logger = logging.getLogger("samerun")

KIND = "frozen"
Files = Mapping[str, tuple[Path, dict[str, Any]]]
"""By the name of a file that the run has: where it is, and its entry in a manifest."""


def name_of(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}\n".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return f"{KIND}-{digest.hexdigest()[:32]}.safetensors"


def files_of(checkpoint: Checkpoint) -> Files:
    files = checkpoint.manifest["files"].items()
    return {name: (checkpoint.place_of(name), entry) for name, entry in files if name.startswith(KIND)}


def store(folder: Path, name: str, tensors: Mapping[str, Tensor], earlier_files: Files) -> dict[str, Any]:
    """Give a checkpoint its frozen file, and write that only if the run has no intact copy. Returns its entry."""
    storage = storage_of(folder)
    path = folder / name if storage.is_file_system else folder.parent / SHARED / name
    if name in earlier_files:
        earlier, entry = earlier_files[name]
        with suppress(OSError):  # it may be gone, and some file systems have no links
            file = storage.open(earlier)
            # An object store checks its own bytes, and reading them would cost as much as writing them.
            if file.size == entry["bytes"] and not storage.is_file_system and earlier == path:
                return entry
            if file.size == entry["bytes"] and storage.is_file_system and file.checksum() == entry["sha256"]:
                if earlier != path:
                    path.hardlink_to(earlier)
                return {"bytes": entry["bytes"], "sha256": entry["sha256"]}
    return storage.write_tensors(path, tensors) | ({} if storage.is_file_system else {"shared": True})


def repair(checkpoint: Checkpoint, file: str, weights: Weights, ranks: CpuGroup) -> bool:
    """Write a damaged file again from the model's initial weights, if those have the same bits. All ranks call it.

    All checkpoints of a run share that one file, so there is no earlier one to fall back on.
    """
    shards, tensors = weights.shards(), {}
    for saved, entry in checkpoint.manifest["tensors"].items():
        name = saved.removeprefix("weights/")
        if chunks := [chunk for chunk in entry["chunks"] if chunk["file"] == file]:
            if name not in weights.catalog.entries:
                return False
            whole = weights.gather(name, shards.get(name))
            for chunk in chunks if ranks.rank == 0 else ():
                part = whole[region(chunk["offset"], chunk["shape"])].clone(memory_format=torch.contiguous_format)
                tensors[chunk["key"]] = torch.view_as_real(part) if part.is_complex() else part

    def write() -> bool:
        if name_of(tensors) != file:
            return False
        storage = storage_of(path := checkpoint.place_of(file))
        with disk.writing(path):
            storage.make_folder(path.parent)
            storage.write_tensors(path, tensors)
        logger.warning("%s was damaged. It is written again, from the frozen weights that the run started with.", path)
        return True

    return ranks.on_first(write)
