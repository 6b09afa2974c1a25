"""Starts `samerun train` from a fork server, which spares each launch the seconds of its imports, and watches it."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from multiprocessing.context import ForkServerContext
from pathlib import Path
from typing import Any

import psutil

from benchmarks import s3
from samerun import cli
from samerun.checkpoint.store import Store, find_checkpoint
from samerun.distributed.cpu_group import CpuGroup
from samerun.paths import as_path

STORES = {"disk": nullcontext, "moto": s3.server, "SeaweedFS": s3.seaweedfs}
_PATIENCE_SECONDS = 200


def fork_server() -> ForkServerContext:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's polling threads would preempt those that work
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    context = multiprocessing.get_context("forkserver")
    lazy = ["samerun.parallel.ddp", "samerun.parallel.fsdp", "samerun.storage.objects", "torch.distributed.checkpoint"]
    context.set_forkserver_preload(
        ["psutil", "s3fs", "torch._dynamo", "samerun.cli.app", "samerun.engine.trainer", *lazy]
    )
    return context


class Job:
    """A run folder, and the command that trains in it. Each launch has `folder` as its working directory."""

    def __init__(self, context: ForkServerContext, folder: Path, settings: Mapping[str, Any], is_on_s3: bool) -> None:
        self._context, self.folder, self._sessions = context, folder, set[int]()
        self.run_dir = as_path(f"{s3.BUCKET}/{folder.name}") if is_on_s3 else folder / "run"
        folder.mkdir()
        (folder / "train.json").write_text(json.dumps({**settings, "run_dir": str(self.run_dir)}))

    def start(self, *overrides: str, variables: Mapping[str, str] = {}, into_closed_pipe: bool = False) -> None:
        (self.folder / "output").write_text("")
        arguments = self.folder, overrides, {**os.environ, **variables}, into_closed_pipe
        self._process = self._context.Process(target=_train, args=arguments)
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid
        self._sessions.add(self.pid)

    def wait_until(self, condition: Callable[[], bool], poll_seconds: float = 0.003) -> bool:
        """False if the command has ended first."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while self._process.is_alive():
                if condition():
                    return True
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The command hangs:\n{self.output}")
                self._process.join(poll_seconds)
        except BaseException:  # a Ctrl-C does not reach the job, which has a session of its own
            self.signal_all(signal.SIGKILL)
            raise
        return False

    def wait(self) -> int | None:
        """The exit code."""
        self.wait_until(lambda: False)
        return self._process.exitcode

    def finish(self) -> None:
        if code := self.wait():
            raise RuntimeError(f"With no fault, the command failed with {code}:\n{self.output}")

    def signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError):
            (os.killpg if os.getpgid(self.pid) == self.pid else os.kill)(self.pid, number)

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text()

    def saved_step(self) -> int:
        return max(Store(self.run_dir).steps(), default=0)

    def result(self) -> dict[str, object]:
        """The last checkpoint's step and tensors, a hook's among them, and the log without its timing."""
        last = find_checkpoint(self.run_dir, "The run", CpuGroup())
        tensors = {name: last.read(name).numpy().tobytes() for name in last.manifest["tensors"]}
        assert any(name.startswith("hooks") for name in tensors)
        lines = map(json.loads, (self.run_dir / "metrics.jsonl").read_text().splitlines())
        log = [{name: value for name, value in line.items() if not name.startswith("speed/")} for line in lines]
        return {"step": last.step} | tensors | {f"line {number} of the log": line for number, line in enumerate(log, 1)}

    def processes_left(self) -> int:
        """Of all its launches."""

        def count() -> int:
            found = 0
            for process in psutil.process_iter(["status"]):
                with suppress(ProcessLookupError):
                    found += os.getsid(process.pid) in self._sessions and process.info["status"] != psutil.STATUS_ZOMBIE
            return found

        deadline = time.monotonic() + 30
        while count() and time.monotonic() < deadline:
            time.sleep(0.05)
        return count()


def _train(folder: Path, overrides: tuple[str, ...], environ: dict[str, str], into_closed_pipe: bool) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ.update(environ, TMPDIR=str(folder))  # a killed job cannot tidy up
    tempfile.tempdir = None
    output = os.open("output", os.O_WRONLY | os.O_APPEND)
    if into_closed_pipe:
        reading, output = os.pipe()
        os.close(reading)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # In the command's first instants Python would raise KeyboardInterrupt anywhere, and exit as it sees fit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)  # not the fork server that this process came from
    sys.argv = ["samerun", "train", "train.json", *overrides]
    cli.main()
