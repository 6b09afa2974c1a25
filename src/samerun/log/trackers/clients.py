"""The clients of MLflow and Weights & Biases. Making one opens the tracker's run. After any error, a new one is made.

`send` leaves out the values that the tracker has, as a resume repeats the steps since its checkpoint. The status that
`close` takes is finished, stopped or failed.
"""

import json
import math
import os
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.config.changes import flatten
from samerun.paths import without_secrets

_ID_TAG = "samerun.id"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_NAME, _LONGEST_VALUE = 250, 5000

Line = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What the sender is told."""

    kind: str
    id: str
    """The same in all launches of a run."""
    name: str | None
    folder: str | None
    """The run's, if it is local."""
    options: dict[str, Any]
    """For the client alone, as they may hold a password."""
    settings: dict[str, Any]
    is_finished: bool
    """If so, these settings are not those that trained, and replace none."""
    parent: int


class Wandb:
    """Its steps can only rise. A step's line and its evaluation's make one row."""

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


class Mlflow:
    """It would show a value twice if it got it twice."""

    def __init__(self, job: Job) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = client = MlflowClient(job.options["uri"])
        experiment = _experiment_id(client, job.options["experiment"])
        runs = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{job.id}'")
        run = runs[0] if runs else client.create_run(experiment, tags={_ID_TAG: job.id}, run_name=job.name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")

        # A parameter cannot change, so what differs after a resume is a tag.
        settings, first = {_name(key): _text(value) for key, value in flatten(job.settings)}, run.data.params
        changed = {f"now.{key}": text for key, text in settings.items() if first.get(key, text) != text}
        changed |= {tag: settings[key] for key in settings if (tag := f"now.{key}") in run.data.tags}
        new = [Param(key, text) for key, text in settings.items() if key not in first]
        tags = [] if job.is_finished else [RunTag(key, text) for key, text in changed.items()]
        client.log_batch(self._id, params=new, tags=tags)
        # A run comes with the latest value of each metric, so no history has to be read.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def send(self, lines: Sequence[Line]) -> None:
        from mlflow.entities import Metric

        now, metrics = round(1000 * time.time()), []
        for line in lines:
            for name, value in line.items():
                if name != "step" and line["step"] > self._last_steps.get(key := _name(name), -1):
                    self._last_steps[key] = line["step"]
                    metrics.append(Metric(key, math.nan if value is None else float(value), now, line["step"]))
        if metrics:
            self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


def _experiment_id(client: Any, name: str | None) -> str:
    if not (name := name or os.environ.get("MLFLOW_EXPERIMENT_NAME")):
        return os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
    found = client.get_experiment_by_name(name)
    return str(found.experiment_id if found else client.create_experiment(name))


def _name(name: str) -> str:
    """MLflow takes only what could be a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))[:_LONGEST_VALUE]
