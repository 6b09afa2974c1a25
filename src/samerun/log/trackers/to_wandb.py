"""Weights & Biases, whose steps can only rise. A step's line and its evaluation's make one row."""

import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from samerun.log.trackers.job import Job, Line
from samerun.paths import without_secrets


class Wandb:
    def __init__(self, job: Job) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        defaults = {"name": job.name, "dir": job.folder}
        options: dict[str, Any] = {k: value for k, value in defaults.items() if f"WANDB_{k.upper()}" not in os.environ}
        config = job.settings | job.options.get("config", {})
        options |= job.options | {"config": None if job.is_finished else config}
        if url := (options.get("settings") or {}).get("base_url"):
            # The client logs in with its key alone, and writes this URL to its log files.
            options["settings"] = options["settings"] | {"base_url": without_secrets(url)}
        self._run = wandb.init(**options, id=job.id, resume="allow", reinit="finish_previous")
        self._run.config.setdefaults(config)
        self._first_step, self._note = self._run.step, None
        if self._run.offline:  # there is no server to ask, and `wandb sync` joins the launches
            self._note = Path(job.folder or tempfile.gettempdir(), "wandb", f"{job.id}.sent")
            self._note.parent.mkdir(exist_ok=True)
            with suppress(FileNotFoundError, ValueError):
                self._first_step = int(self._note.read_text()) + 1

    def send(self, lines: Sequence[Line]) -> None:
        new = [line for line in lines if line["step"] >= self._first_step]
        for line in new:
            values = {name: math.nan if value is None else value + 0 for name, value in line.items() if name != "step"}
            self._run.log(values, step=line["step"])
        if new and self._note:
            self._note.write_text(str(new[-1]["step"]))

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))
