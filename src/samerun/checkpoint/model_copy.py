"""The run folder's copy of a Hugging Face model's files. Their source may change or vanish while a run lasts."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samerun.checkpoint.record import Record
from samerun.errors import CheckpointError, InputError
from samerun.hf.model_files import ModelFiles
from samerun.storage import disk, storage_of

FOLDER = "model"


def write(files: ModelFiles, run_dir: Path) -> None:
    storage, folder = storage_of(run_dir), _place(run_dir, files.checksums())
    with disk.writing(folder):
        for name, content in files.contents.items():
            # On a remote file system a kill can leave a part of one.
            if not storage.exists(folder / name) or storage.open(folder / name).size != len(content):
                storage.make_folder((folder / name).parent)
                storage.replace(folder / name, content)


def read(record: Record, run_dir: Path | None) -> ModelFiles:
    checksums, kind = record.model_files or {}, (record.transformers or {}).get("class")
    if not (checksums and run_dir and storage_of(run_dir).exists(folder := _place(run_dir, checksums))):
        return ModelFiles({}, record.commit, kind)
    with disk.reading(folder):
        files = ModelFiles({name: storage_of(folder).read(folder / name) for name in checksums}, record.commit, kind)
    if files.checksums() != checksums:
        raise CheckpointError(
            f"{folder} is not as the run wrote it. Restore it, or remove it to read the model's own files."
        )
    return files


def require_unchanged(record: Record, name: str, files: ModelFiles, described: dict[str, Any] | None) -> None:
    """For the export of a checkpoint that has no copy beside it, so that the model's own files have been read."""
    change = record.differences(Record(transformers=described)).get("model")
    if record.model_files and record.model_files != files.checksums():
        change = change or "its config or its tokenizer"
    if change:
        raise InputError(
            f"{name} has changed since the run read it: {change.removeprefix('model: ')}.\n"
            "Restore it, or export to a .safetensors file."
        )


def _place(run_dir: Path, checksums: Mapping[str, str]) -> Path:
    """Named by the content, so that earlier checkpoints keep their files when a resume changes the model."""
    if any(".." in name or name.startswith("/") for name in checksums):
        raise CheckpointError(f"A checkpoint in {run_dir} names a model's file outside the run folder.")
    return run_dir / FOLDER / hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]
