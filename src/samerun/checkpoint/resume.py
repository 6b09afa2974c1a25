"""The checkpoint that a launch will resume, and how the launch differs from it: in settings, data and numerics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from samerun.checkpoint import cooling
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.checkpoint.state import ATTRIBUTES
from samerun.checkpoint.store import checkpoint_at
from samerun.config import Config
from samerun.config.changes import differences, is_accepted
from samerun.config.defaults import with_defaults
from samerun.config.duration import Clock
from samerun.config.files import as_data
from samerun.config.layout import ParallelDims
from samerun.config.parallel import Parallel
from samerun.device.caveats import Caveat, CaveatKind
from samerun.errors import InputError

BatchChanges = tuple[tuple[int, int], ...]
"""The steps done and the samples consumed at each point where a resume has changed `batch.size`."""


def accepted_changes(
    saved: Mapping[str, Any], run_dir: Path | None, shown: Path, config: Config, record: Record, clock: Clock | None
) -> dict[str, str]:
    """A line for each change, by its key. Raises unless `resume.accept_changes` covers all that need it.

    `val_data` does not, and nor does a cooldown that leaves the past as it was. Only with the `clock` is that checked.
    """
    accepted = config.resume.accept_changes
    changes = differences(saved["settings"], as_data(config), run_dir, saved.get("working_dir"), step=saved["step"])
    # A model that is given as an instance may have these attributes' values already.
    restored = saved.get("state", {}).get(ATTRIBUTES, {}).get("merged", ())
    of_record = Record.of(saved).without_options(restored).differences(record.without_options(restored))
    if any(key.startswith("task") for key in changes):
        of_record.pop("model", None)  # the settings say why it differs
    changes |= of_record
    keys = [key for key in changes if key != "val_data"]
    timing, reasons = cooling.keys_among(keys, saved, config), []
    if clock and not all(is_accepted(key, accepted) for key in timing):
        reasons = cooling.rewritten_past(saved, config, clock)
    keys = [key for key in keys if reasons or key not in timing]
    if refused := [changes[key] for key in keys if not is_accepted(key, accepted)]:
        if clock and clock.total_steps <= saved["step"]:
            reasons.append(f"It has reached its end at step {saved['step']}, so accepting this would train nothing.")
        raise InputError(
            "\n  ".join([f"This run differs from the one in {shown}:", *refused])
            + "".join(f"\n{reason}" for reason in reasons)
            + f"\nSet resume.accept_changes=true, or to [{','.join(keys)}], to go on with the changes. "
            "Or use another run_dir to start anew."
        )
    return changes


def batch_changes_after(manifest: Mapping[str, Any], batch_size: int) -> BatchChanges:
    """The changes so far, and a new one if the run goes on from this manifest with another `batch.size`."""
    changes = tuple((step, samples) for step, samples in manifest.get("batch_changes", ()))
    step, samples = changes[-1] if changes else (0, 0)
    now = manifest["step"], manifest["state"]["position"]["samples"]
    return changes if samples + (now[0] - step) * batch_size == now[1] else (*changes, now)


def coming_checkpoint(config: Config, branch_point: Path | None = None) -> tuple[Checkpoint | None, bool]:
    """The checkpoint that a launch will resume, and whether it is another run's, which makes this run a branch.

    Defaults and schedules depend on it, so it is needed before the restore. A bad path is reported by the restore.
    """
    if own := config.run_dir and checkpoint_at(config.run_dir):
        return own, False
    return checkpoint_at(branch_point or config.resume.path) if config.resume.path else None, True


def coming_header(config: Config, branch_point: Path | None) -> tuple[dict[str, Any] | None, bool]:
    """As `coming_checkpoint`, with only the header, which is small enough to send to all ranks."""
    checkpoint, is_branch = coming_checkpoint(config, branch_point)
    return (checkpoint.header, is_branch) if checkpoint else (None, False)


@dataclass(frozen=True)
class Numerics:
    """What decides a run's rounding beside its settings."""

    dims: ParallelDims
    parallel: Parallel
    device: str
    """cpu, or the GPU's name."""
    onednn_linear: bool
    threads: int = field(default_factory=torch.get_num_threads)

    def saved(self) -> dict[str, Any]:
        saved = {"device": self.device, "onednn_linear": self.onednn_linear, "layout": str(self.dims)}
        if self.device != "cpu":
            return saved
        processor = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.backends.cpu.get_cpu_capability()}"
        return saved | {"processor": processor, "threads": self.threads}

    def caveats(self, manifest: Mapping[str, Any] | None) -> list[Caveat]:
        """Notes on resuming this checkpoint, if any. They refuse nothing, since runs are meant to move."""
        texts, before = [], self.saved() | (manifest or {}).get("machine", {})
        dims_before = ParallelDims.parse(with_defaults(manifest["settings"])["layout"]) if manifest else self.dims
        was_sharded, is_sharded = bool(dims_before.fsdp), bool(self.dims.fsdp)
        for key in "param_dtype", "reduce_dtype":
            if (dtype := getattr(self.parallel, key)) and was_sharded != is_sharded:
                texts.append(
                    f"parallel.{key}: {dtype} acts only under fsdp, so it {_starts_or_stops(is_sharded)} with this "
                    f"resume on {self.dims}, and the run rounds differently from here on."
                )
            elif dtype and not is_sharded:
                texts.append(f"parallel.{key} acts only under fsdp, so precision alone sets this run's types.")
        if before["device"] != self.device:
            texts.append(f"The run moves from {before['device']} to {self.device}, where dropout may draw other masks.")
        elif before["onednn_linear"] != self.onednn_linear:
            texts.append(
                f"Running linear layers as convolutions (SAMERUN_ONEDNN, on AMD CPUs) "
                f"{_starts_or_stops(self.onednn_linear)} with this resume, so the run rounds differently from here on."
            )
        return [Caveat(CaveatKind.ROUNDING, text) for text in texts]


def _starts_or_stops(applies: bool) -> str:
    return "starts applying" if applies else "stops applying"
