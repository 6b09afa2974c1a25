"""The hooks that send the lines of metrics.jsonl to TensorBoard, Weights & Biases and MLflow."""

import inspect
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

from samerun.checkpoint.log_file import METRICS
from samerun.config.files import as_data
from samerun.config.schema import Log
from samerun.errors import InputError, missing_extra, suggest
from samerun.hooks.base import Event, Hook
from samerun.paths import is_url
from samerun.storage import disk, storage_of

logger = logging.getLogger("samerun")

_ID_FILE = "{}-id.txt"
_USUAL_WANDB_KEYS = "project", "entity", "name", "group", "job_type", "tags", "mode", "config", "settings"
"""These are let through without the seconds that importing the client takes."""


class TensorBoard(Hook):
    """`log.tensorboard: true` adds one that writes to `tensorboard/` in the run folder."""

    def __init__(self, folder: str | Path) -> None:
        if find_spec("tensorboard") is None:
            raise missing_extra("tensorboard", "log.tensorboard", "log.tensorboard")
        self._folder = Path(folder)
        self._writer: Any = None

    def after_step(self, event: Event) -> None:
        for line in event.lines if event.trainer.rank == 0 else ():
            if self._writer is None:
                from torch.utils.tensorboard import SummaryWriter

                self._wait_for_a_later_name()
                # The purge hides what a killed run logged past the checkpoint that this one resumes from.
                follows_own_line = "samples" not in line and line["step"] > 0  # which is there, and must stay
                self._writer = SummaryWriter(str(self._folder), purge_step=line["step"] + follows_own_line)
            for name, value in line.items():
                if name != "step" and value is not None:
                    self._writer.add_scalar(name, float(value), line["step"])
        if event.lines and self._writer:
            self._writer.flush()

    after_eval = on_end = after_step

    def _wait_for_a_later_name(self) -> None:
        """TensorBoard reads files in the order of their names, which start with the second that each was opened in.

        Within one second, an earlier launch's file may come last, and its purge would hide this launch's steps.
        """
        if any(self._folder.glob(f"events.out.tfevents.{int(now := time.time())}.*")):
            time.sleep(1 - now % 1)

    def _release(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


class Tracker(Hook):
    """`log.wandb` and `log.mlflow`: hands the log to a process of its own, which talks to the tracker.

    A client in this process could block a step, hold the interpreter's lock, or use the global generators.
    """

    def __init__(self, kind: str, has_stopped_early: Callable[[], bool]) -> None:
        if find_spec(kind) is None or not getattr(find_spec(kind), "origin", None):  # a folder of its runs is no client
            raise missing_extra(kind, f"log.{kind}", f"log.{kind}")
        self._kind, self._id, self._status = kind, "", "failed"
        self._has_stopped_early = has_stopped_early
        self._spool: IO[bytes] | None = None
        self._waiter: threading.Thread | None = None

    def on_start(self, event: Event) -> None:
        if event.trainer.rank != 0:
            return
        config = event.trainer.config
        run_dir, settings = config.run_dir, as_data(config)
        # Only what the client logs in with keeps its secrets.
        login = config.log.model_dump(mode="json", include={self._kind: {"uri", "settings"}}, fallback=str)
        self._id, self._status = self._id_of(run_dir, event.step), "failed"
        job = {
            "kind": self._kind,
            "id": self._id,
            "name": run_dir and run_dir.resolve().name,
            "folder": str(run_dir.resolve()) if run_dir and not is_url(run_dir) else None,
            "options": settings.pop("log")[self._kind] | login[self._kind],
            "settings": settings,
            "is_finished": self._is_finished(event),
            "parent": os.getpid(),
        }
        try:
            self._start(job, run_dir / METRICS if run_dir and event.step else None)
        except OSError as error:
            self._give_up(error)

    def after_step(self, event: Event) -> None:
        if event.lines:
            self._write(*event.lines)

    after_eval = after_step

    def on_end(self, event: Event) -> None:
        self.after_step(event)
        self._status = "finished" if self._is_finished(event) else "stopped"

    def _is_finished(self, event: Event) -> bool:
        return event.step >= event.trainer.total_steps or self._has_stopped_early()

    def _release(self) -> None:
        """Only a finished run waits for the sender, as no later launch would make up for what it has missed."""
        self._write({"end": self._status})
        if self._spool:
            self._spool.close()
        if self._waiter and self._status == "finished":
            self._waiter.join()
        self._spool = self._waiter = None

    def _id_of(self, run_dir: Path | None, step: int) -> str:
        """A run that starts at step 0 has a new log, and so a new id. So has a copy of a run."""
        known = self._id if step else ""
        if run_dir is None:
            return known or uuid.uuid4().hex
        storage, path = storage_of(run_dir), run_dir / _ID_FILE.format(self._kind)
        with disk.writing(path):
            text = storage.read(path).decode("utf-8-sig") if step and storage.exists(path) else ""
            known, _, place = (part.strip() for part in text.partition("\n"))
            here = "" if is_url(path) else str(path.resolve())
            if not known or (here and _is_copy(path, Path(place), known)):
                known = uuid.uuid4().hex
            if text != (new := f"{known}\n{here}"):
                storage.replace(path, new.encode())
        return known

    def _start(self, job: dict[str, Any], log: Path | None) -> None:
        """The sender reads a file that has no name, so it never makes this process wait, and outlives it."""
        self._spool = spool = tempfile.TemporaryFile()  # noqa: SIM115
        spool.write(json.dumps(job).encode() + b"\n")
        if log:
            with suppress(FileNotFoundError), storage_of(log).local_copy(log) as copy, copy.open("rb") as earlier:
                shutil.copyfileobj(earlier, spool)
        spool.flush()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "samerun.log.trackers.sender", str(spool.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=2,
            pass_fds=[spool.fileno()],
            start_new_session=True,  # Ctrl-C is for the run, whose last lines are yet to be sent
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._waiter = threading.Thread(target=process.wait, daemon=True)
        self._waiter.start()

    def _write(self, *lines: Any) -> None:
        try:
            if self._spool:
                self._spool.write("".join(json.dumps(line) + "\n" for line in lines).encode())
                self._spool.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        logger.warning(
            "log.%s sends nothing more in this launch, and the next one makes up for it: %s", self._kind, error
        )
        with suppress(OSError):
            if self._spool:
                self._spool.close()
        self._spool = self._waiter = None


def _is_copy(file: Path, original: Path, run_id: str) -> bool:
    """A folder that was moved has left no original behind."""
    try:
        return not file.parent.samefile(original.parent) and original.read_bytes().startswith(run_id.encode())
    except OSError:
        return False


def trackers_for(log: Log, has_stopped_early: Callable[[], bool]) -> list[Tracker]:
    trackers = [Tracker(kind, has_stopped_early) for kind in ("wandb", "mlflow") if getattr(log, kind) is not None]
    _require_wandb_arguments(log.wandb or {})
    return trackers


def _require_wandb_arguments(options: dict[str, Any]) -> None:
    if unusual := sorted(options.keys() - _USUAL_WANDB_KEYS):
        import wandb

        known = inspect.signature(wandb.init).parameters
        for key in (key for key in unusual if key not in known):
            hint = " Set WANDB_API_KEY, or log.wandb.settings.api_key." if "key" in key else suggest(key, known)
            raise InputError(f"log.wandb.{key} is no argument of wandb.init.{hint}", f"log.wandb.{key}")
