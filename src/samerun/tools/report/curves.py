"""Reads what a report shows from a run folder. It runs none of the run's code."""

import json
import logging
import math
from array import array
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samerun.checkpoint.log_file import METRICS
from samerun.checkpoint.record import Record
from samerun.checkpoint.store import Store
from samerun.config.changes import flatten
from samerun.config.defaults import with_defaults
from samerun.config.parsing import read_settings
from samerun.config.skip import Skip
from samerun.errors import InputError, listing
from samerun.log.spikes import Spikes, replay_command
from samerun.paths import without_secrets
from samerun.storage import disk, storage_of
from samerun.storage.run_folder import CONFIG

logger = logging.getLogger("samerun")


@dataclass
class Curve:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    """NaN where the log has null."""


class Spike(NamedTuple):
    name: str
    value: float
    command: str


@dataclass(frozen=True)
class Run:
    name: str
    curves: dict[str, Curve]
    skipped: list[int]
    resumes: list[int]
    """The steps after which it was resumed."""
    settings: dict[str, Any]
    """By their dotted keys. There are none without a config.yaml."""
    record: Record | None
    """That of its newest checkpoint."""
    spikes: dict[int, Spike]
    """By the step at which each begins."""

    @property
    def last_step(self) -> int:
        return int(max(curve.steps[-1] for curve in self.curves.values()))

    @classmethod
    def read(cls, folder: Path, name: str) -> "Run":
        curves: dict[str, Curve] = defaultdict(Curve)
        skipped, garbled, spikes = [], [], {}
        settings, skip = _settings(folder), Skip()
        with suppress(ValueError):  # config.yaml may have been edited
            skip = Skip(steps=settings.get("skip.steps", []))
        finder = Spikes(skip.lists)
        storage, path = storage_of(folder), folder / METRICS
        with disk.reading(path):
            if not storage.exists(path):
                raise InputError(f"{folder} has no {METRICS}, so it is no run folder, or has logged nothing yet.")
            with storage.local_copy(path) as copy, copy.open("rb") as file:
                for number, text in enumerate(file, 1):
                    if (parsed := _parse(text)) is None:
                        if text.strip() and text.endswith(b"\n"):  # else it is still being written
                            garbled.append(str(number))
                        continue
                    step, line = parsed
                    for key, value in line.items():
                        curves[key].values.append(value)
                        curves[key].steps.append(step)
                    if line.get("skipped"):
                        skipped.append(step)
                    if found := finder.begun_by(line | {"step": step}):
                        command = replay_command(step, folder, has_task="task" in settings or not settings)
                        spikes[step] = Spike(found, line[found], command)
        fault = f"{path}:{listing(garbled)}: this is no JSON object of a step and numbers."
        if not curves:
            raise InputError(fault if garbled else f"{path} is empty: the run has logged nothing yet.")
        if garbled:
            logger.warning("%s It is left out.", fault)
        newest = Store(folder).newest_readable()
        resumes = [entry["step"] for entry in newest.manifest["history"]] if newest else []
        record = Record.of(newest.manifest) if newest else None
        return cls(name, dict(curves), skipped, resumes, settings, record, spikes)


def _settings(folder: Path) -> dict[str, Any]:
    storage, path = storage_of(folder), folder / CONFIG
    with disk.reading(path):
        if not storage.exists(path):
            return {}
        try:
            with storage.local_copy(path) as copy:
                return dict(flatten(without_secrets(with_defaults(read_settings(copy)))))
        except InputError as error:
            logger.warning("%s The run's settings are left out.", error)
            return {}


def _parse(text: bytes) -> tuple[int, dict[str, float]] | None:
    try:
        line = json.loads(text)
        return int(line.pop("step")), {key: math.nan if value is None else value + 0.0 for key, value in line.items()}
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None
