"""Which settings, data and machine held at each step of a stored run.

A launch describes itself in launch.json and in its checkpoints. At each resume, the history gains an entry with what
was different before. So all that held earlier is found by going back from the newest description.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from samerun.checkpoint.format import Checkpoint, Damaged, Vanished
from samerun.checkpoint.log_file import METRICS, stored_lines
from samerun.checkpoint.record import Record
from samerun.checkpoint.store import Store
from samerun.config.changes import has_plateau
from samerun.config.defaults import with_defaults
from samerun.data.batches import Position
from samerun.errors import InputError
from samerun.storage import disk
from samerun.storage.run_folder import LAUNCH

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "tf32": "tfloat32", "fp32": "float32", "fp64": "float64"}
"""From the narrowest."""


@dataclass(frozen=True)
class Stretch:
    """The steps that one launch has trained, or will."""

    after: int
    until: int | None
    """None for the newest launch."""
    header: Mapping[str, Any]
    """As that of a checkpoint which the launch wrote."""
    changes: tuple[str, ...] = ()
    """Those that were accepted as it started."""
    keeps_optimizer: bool = True
    is_known: bool = True
    """Release 0.1 kept no settings from before a change. The header then is that of a later launch."""

    @property
    def settings(self) -> dict[str, Any]:
        return with_defaults(self.header["settings"])

    @property
    def given(self) -> dict[str, Any]:
        return as_given(self.header["settings"])

    @property
    def machine(self) -> dict[str, Any]:
        return self.header.get("machine", {})

    @property
    def record(self) -> Record:
        return Record.of(self.header)

    @property
    def dtype(self) -> str:
        settings = self.settings
        used = settings["precision"], settings["parallel"]["param_dtype"], settings["parallel"]["reduce_dtype"]
        # cuDNN's convolutions use TF32 unless it is forbidden.
        has_tf32 = self.machine.get("device", "cpu") != "cpu" and settings["tf32"] is not False and used[0] != "fp64"
        return next(dtype for name, dtype in _DTYPES.items() if name in used or (name == "tf32" and has_tf32))

    @property
    def has_router(self) -> bool:
        """Going by the names of its modules."""
        return "expert" in str(self.record.modules).lower()

    @property
    def has_plateau(self) -> bool:
        return has_plateau(self.settings)

    def position_before(self, step: int) -> Position:
        """For map-style data."""
        known = self.header["state"]["position"]
        samples = known["samples"] + (step - 1 - self.header["step"]) * self.settings["batch"]["size"]
        return Position(samples, start=known.get("start"))

    def same_bits_as(self, other: "Stretch") -> bool:
        """Whether the promise is that both compute a step to the same bits, if they are the same run."""
        mine = self._arithmetic()
        return mine is not None and mine == other._arithmetic()

    def _arithmetic(self) -> object:
        """All that decides the rounding. None if that is unknown, or may differ each time."""
        settings, machine = self.settings, dict(self.machine)
        is_repeatable = machine.get("device") == "cpu" or settings["deterministic"] or settings["exact"]
        if "layout" not in machine or not is_repeatable or settings["compile"] or settings["batch"]["micro"] == "auto":
            return None
        versions = {name: self.record.versions.get(name) for name in ("samerun", "torch")}
        if settings["exact"]:
            return machine | {"layout": None, "threads": None}, versions, settings["batch"]
        parallel = settings["parallel"] | {"timeout": None}
        return machine, versions, settings["batch"], parallel, settings["deterministic"]


def as_given(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, to make a config of. An lr that was not given must not override that of `Task.optimizer`."""
    return with_defaults(saved) | {"optimizer": saved["optimizer"]}


def before_resume(saved: Mapping[str, Any], now: Mapping[str, Any], has_changes: bool) -> dict[str, Any]:
    """For an entry of the history: the parts of the `saved` header that are not as in the launch that resumes it."""
    settings, record = as_given(saved["settings"]), Record.of(saved)
    # The sums of unchanged data may differ too, in how many samples there was time to read.
    whole = replace(record, val_data=record.val_data or {}).saved() if has_changes else {"versions": record.versions}
    if record.val_data is None:  # release 0.1 did not record it, so it counts as unchanged
        whole.pop("val_data", None)
    position = saved["state"]["position"]
    return {
        "settings": {key: value for key, value in settings.items() if value != now["settings"].get(key)},
        "record": {key: value for key, value in whole.items() if value != now["record"][key]},
        "machine": saved.get("machine", {}),
        # A stream's own state may be large, and may hold tensors.
        "position": {key: value for key, value in position.items() if key != "stream_state"},
    }


@dataclass(frozen=True)
class History:
    run_dir: Path
    stretches: list[Stretch]
    """From the first step on, so a branch has those of its parent too."""
    checkpoints: list[int]
    """The steps of those that are on disk."""

    @classmethod
    def of(cls, run_dir: Path) -> Self:
        store = Store(run_dir)
        header, steps = _newest_header(store), store.steps()
        stretches: list[Stretch] = []
        until, is_known = None, True
        first: dict[str, Any] = {"step": 0, "changes": []}
        for entry in [*reversed(header["history"]), first]:
            own = [step for step in steps if until is not None and entry["step"] < step <= until]
            for step in own[-1:] if not is_known else ():
                with suppress(Damaged, Vanished):
                    header, is_known = Checkpoint.open(store.path(step)).header, True
            changes, keeps_optimizer = tuple(entry["changes"]), entry.get("branch", {}).get("optimizer", True)
            stretches.append(Stretch(entry["step"], until, header, changes, keeps_optimizer, is_known))
            header, until = _going_back(header, entry), entry["step"]
            is_known &= "before" in entry or not changes
        return cls(run_dir, _without_empty(stretches[::-1]), steps)

    def at(self, step: int) -> Stretch:
        stretch = next(one for one in self.stretches if one.until is None or step <= one.until)
        if not stretch.is_known:
            later = next(one for one in self.stretches if one.after >= step and one.changes)
            raise InputError(
                f"Step {step} of {self.run_dir} cannot be computed again. A resume after step {later.after} changed "
                f"{'; '.join(later.changes)}, and the release that made it did not keep what held before."
            )
        return stretch

    def last_step(self) -> int:
        """That the log has."""
        return max((line["step"] for line in self.lines()), default=0)

    def lines(self) -> Iterator[dict[str, Any]]:
        return stored_lines(self.run_dir / METRICS)


def _newest_header(store: Store) -> dict[str, Any]:
    path = store.run_dir / LAUNCH
    with disk.reading(path), suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return json.loads(store.storage.read(path))
    if checkpoint := store.newest_readable():
        return checkpoint.header
    raise InputError(f"{store.run_dir} is no run folder, or its run has not started yet.")


def _going_back(header: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    header = {**header, "history": header["history"][:-1]}
    if not (before := entry.get("before")):
        return {**header, "machine": {}}
    earlier: dict[str, Any] = {key: header[key] | before[key] for key in ("settings", "record") if key in header}
    earlier |= {"step": entry["step"], "machine": before["machine"], "state": {"position": before["position"]}}
    changes = [change for change in header.get("batch_changes", ()) if change[0] < entry["step"]]
    return {**header, **earlier, "batch_changes": changes}


def _without_empty(stretches: list[Stretch]) -> list[Stretch]:
    """A launch that trained no step hands its changes on to the next."""
    kept: list[Stretch] = []
    for stretch in stretches:
        if kept and kept[-1].after == stretch.after:
            empty = kept.pop()
            keeps_optimizer = empty.keeps_optimizer and stretch.keeps_optimizer
            stretch = replace(stretch, changes=empty.changes + stretch.changes, keeps_optimizer=keeps_optimizer)
        kept.append(stretch)
    return kept
