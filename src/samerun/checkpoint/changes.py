"""What differs between a checkpoint and the run that resumes it."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.checkpoint.store import Store
from samerun.config import Config
from samerun.config.changes import differences, is_accepted
from samerun.config.files import as_data
from samerun.errors import CheckpointError, InputError, listing

BatchChanges = tuple[tuple[int, int], ...]
"""The steps done and the samples consumed at each point where a resume has changed `batch.size`."""


def accepted_changes(checkpoint: Checkpoint, config: Config, record: Record) -> dict[str, str]:
    """A line for each, by its key. Other validation data needs no accepting."""
    saved, accepted = checkpoint.manifest, config.resume.accept_changes
    changes = differences(saved["settings"], as_data(config), checkpoint.run_dir, saved.get("working_dir"))
    of_record = Record.of(saved).differences(record)
    if any(key.startswith("task") for key in changes):
        of_record.pop("model", None)  # the settings say why it differs
    changes |= of_record
    keys = [key for key in changes if key != "val_data"]
    if refused := [changes[key] for key in keys if not is_accepted(key, accepted)]:
        advice = ""
        if config.has_old_defaults and "train_data" in changes and "task" not in as_data(config):
            advice = '\nThe run is from release 0.1. If it has a built-in task, give make_task defaults="v0.1".'
        raise InputError(
            "\n  ".join([f"This run differs from the one in {checkpoint.path}:", *refused])
            + f"\nSet resume.accept_changes=true, or to [{','.join(keys)}], to go on with the changes. "
            f"Or use another run_dir to start anew.{advice}"
        )
    return changes


def require_same_meaning(
    source: Checkpoint, record: Record, loaded: Collection[str], final_layer: Collection[str]
) -> None:
    """Tensors from `init.path` must compute here what they did there. `loaded` are those that were taken."""
    saved = Record.of(source.manifest)
    if any(".lora_" in name for name in loaded) and saved.adapter_scales not in (None, record.adapter_scales):
        old, new = (listing(map(str, one.adapter_scales or ())) for one in (saved, record))
        raise InputError(
            f"init.path is {source.path}, whose adapters were trained with alpha / rank = {old}, but this model has "
            f"{new}, which would rescale them.\n"
            'Give LoRA that alpha, or start new adapters with init.exclude: ["*.lora_*"].',
            "init.path",
        )
    head = sorted(name for name in final_layer if name in loaded)
    is_classifier = any(source.shapes("weights/").get(name, ())[:1] == (len(record.classes or ()),) for name in head)
    if is_classifier and (moved := saved.renumbered_classes(record)):
        raise InputError(
            f"init.path is {source.path}, whose last layer has other numbers for the classes {listing(moved, 4)}.\n"
            f"Start that layer anew with init.exclude=[{','.join(head)}].",
            "init.path",
        )


def batch_changes_after(manifest: Mapping[str, Any], batch_size: int) -> BatchChanges:
    """Those of a run that goes on from this manifest."""
    changes = tuple((step, samples) for step, samples in manifest.get("batch_changes", ()))
    step, samples = changes[-1] if changes else (0, 0)
    now = manifest["step"], manifest["state"]["position"]["samples"]
    return changes if samples + (now[0] - step) * batch_size == now[1] else (*changes, now)


def checkpoint_at(path: Path) -> Checkpoint | None:
    """The one there, or the newest of the run there, if it can be read. Its files are not checked."""
    with suppress(CheckpointError):
        if manifest := Store(path).newest_manifest():
            return Checkpoint(Store(path).path(manifest["step"]), manifest)
        return Checkpoint.open(path)
    return None


def coming_checkpoint(config: Config) -> tuple[Checkpoint | None, bool]:
    """The one that a launch will go on from, and whether that makes a branch.

    Settings and schedules are built on it before anything is restored. Whatever is wrong with a path is said then.
    """
    if own := config.run_dir and checkpoint_at(config.run_dir):
        return own, False
    return checkpoint_at(config.resume.path) if config.resume.path else None, True


def coming_header(config: Config) -> tuple[dict[str, Any] | None, bool]:
    """As `coming_checkpoint`, with only as much of the manifest as is worth sending to all ranks."""
    checkpoint, is_branch = coming_checkpoint(config)
    if checkpoint is None:
        return None, False
    manifest = checkpoint.manifest
    header = {key: manifest[key] for key in ("step", "settings", "batch_changes") if key in manifest}
    return header | {"state": {"position": manifest["state"]["position"]}}, is_branch
