"""Starts a trial in fresh processes."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from samerun.distributed.processes import exit_with_parent
from samerun.engine.local_ranks import run_on_ranks
from samerun.errors import InputError, SamerunError, Stopped, TrainingError
from samerun.internals.core import import_dynamo
from samerun.storage import disk
from samerun.tools.verify.recording import Load, record
from samerun.tools.verify.trace import Trace, Trial

_LAST_LINES = 20


def run_trial(load: Load, trial: Trial) -> Trace:
    """`load` must pickle. Raises the first error of any rank: an InputError as it is, others as a TrainingError."""
    import_dynamo()  # once, for all forked trials
    forks = sys.platform == "linux" and not trial.in_new_interpreter
    start = (multiprocessing.get_context("fork") if forks else multiprocessing.get_context("spawn")).Process
    with tempfile.TemporaryDirectory(prefix="samerun-verify-") as name:
        folder = Path(name)
        process = start(target=_launch, args=(load, trial, folder, os.getpid()))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
            process.join()
        if process.exitcode == 0 and (folder / "trace").exists():
            return pickle.loads((folder / "trace").read_bytes())
        raise _first_error(folder, process.exitcode or 0)


def _launch(load: Load, trial: Trial, folder: Path, parent: int) -> None:
    gc.freeze()  # a collection would copy every page that this fork shares with its parent
    exit_with_parent(parent)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):  # the task would print the same in every trial
        os.dup2(output, descriptor)
    run_on_ranks(trial.config.layout, partial(_record, load, trial, folder))


def _record(load: Load, trial: Trial, folder: Path) -> None:
    try:
        if trace := record(trial, load, folder / "run"):
            (folder / "trace").write_bytes(pickle.dumps(trace))
    except Exception as error:
        message = str(error) if isinstance(error, SamerunError) else traceback.format_exc().rstrip()
        kept = InputError(message, error.setting) if isinstance(error, InputError) else TrainingError(message)
        with disk.replacing(folder / f"error-{os.getpid()}") as file:
            file.write_bytes(pickle.dumps((time.time(), kept)))
        raise


def _first_error(folder: Path, exit_code: int) -> BaseException:
    if errors := [pickle.loads(path.read_bytes()) for path in folder.glob("error-*")]:
        return min(errors, key=lambda pair: pair[0])[1]
    if exit_code - 128 in (signal.SIGINT, signal.SIGTERM):
        return Stopped(exit_code - 128)
    how = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with {exit_code}"
    output = folder / "output"
    lines = output.read_text(errors="replace").splitlines()[-_LAST_LINES:] if output.exists() else []
    return TrainingError("\n".join([*lines, f"The run {how}."]))
