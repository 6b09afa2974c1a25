"""Runs a job on the ranks of a layout: here, under another launcher, or in processes that PyTorch starts."""

import gc
import json
import math
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from enum import IntEnum
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from samerun.config.layout import ParallelDims
from samerun.distributed.launch import STORE_VARIABLE, Launch
from samerun.distributed.processes import (
    STOP_SIGNALS,
    die_with_parent,
    end_on_stop_signals,
    holding_stop_signals,
    signals_to_handle,
)
from samerun.engine.stopping import announce_interrupt
from samerun.errors import AnotherRankFailed, InputError, SamerunError, Stopped, out_of_memory

_GRACE_SECONDS = 0.5
_SECONDS_TO_SAVE = 600.0
_POLL_SECONDS = 0.1
MOST_LOCAL_RANKS = 256


class _Kind(IntEnum):
    """How a rank ended. The lower, the likelier that this is why the others did."""

    ERROR = 0
    DEATH = 1
    LOST_CONNECTION = 2
    ANOTHER_FAILED = 3
    """Through the error sync. The rank that failed is about to report."""
    STOP = 4


@dataclass(frozen=True)
class _Report:
    rank: int
    kind: _Kind
    message: str
    exit_code: int
    at: float = field(default_factory=time.time)
    is_after_cut: bool = False
    """Then the ranks that could save have done so, and any that is still silent hangs."""


class Failure(NamedTuple):
    """However many ranks fail, one error is shown: the first, or each rank that died."""

    rank: int
    message: str
    exit_code: int


def run_on_ranks(layout: str, job: Callable[[], None]) -> None:
    """For a command, which exits if a rank fails. `job` must pickle."""
    processes = ParallelDims.parse(layout).processes
    if processes == 1 or Launch.find().is_external:
        job()
        return
    if processes > MOST_LOCAL_RANKS:
        raise InputError(
            f"layout is {layout}, which needs {processes:,} processes, but samerun starts at most {MOST_LOCAL_RANKS} "
            "on one host.\nLaunch on several with torchrun or srun."
        )
    if failure := run_local_ranks(processes, job):
        print(failure.message, end="", file=sys.stderr, flush=True)
        sys.exit(failure.exit_code)


def run_local_ranks(
    processes: int, job: Callable[[], None], within: Path | None = None, counts_interrupts: bool = True
) -> Failure | None:
    """It forks, so this process must have run no user code and no kernel, and must not have touched CUDA.

    The ranks meet in a temporary folder, which is made `within` another if that is given.
    """
    import torch.multiprocessing

    import samerun.engine.trainer  # noqa: F401  (forked ranks share these imports, which take seconds)
    from samerun.internals.core import import_dynamo

    import_dynamo()
    gc.freeze()  # a rank's collector would copy every page that it shares with this process
    with ExitStack() as stack:
        with holding_stop_signals():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samerun-", dir=within)))
            ranks = torch.multiprocessing.start_processes(
                _run_rank,
                (processes, os.getpid(), folder, job),
                processes,
                join=False,
                start_method="fork" if sys.platform == "linux" else "spawn",
            ).processes
            stack.enter_context(passing_on_signals(partial(_signal, ranks), counts_interrupts))
            stack.callback(_kill, ranks)
        reports = _wait(ranks, folder)
    if not reports:
        return None
    cause = min(reports, key=lambda report: (report.kind, report.at))
    shown = [report for report in reports if report.kind == _Kind.DEATH] if cause.kind == _Kind.DEATH else [cause]
    return Failure(cause.rank, "".join(sorted({report.message for report in shown})), cause.exit_code)


@contextmanager
def passing_on_signals(send: Callable[[int], None], counts_interrupts: bool = True) -> Iterator[None]:
    """Give the stop signals to `send`, but raise at the second Ctrl-C. Only the main thread can."""
    is_interrupted = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal is_interrupted
        if number == signal.SIGINT and counts_interrupts:
            if is_interrupted:
                raise KeyboardInterrupt
            is_interrupted = True
            announce_interrupt()
        send(number)

    numbers = signals_to_handle() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _signal(ranks: Sequence[BaseProcess], number: int) -> None:
    for process in ranks:
        if process.pid and process.exitcode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)


def _kill(ranks: Sequence[BaseProcess]) -> None:
    for process in ranks:
        process.kill()
    for process in ranks:
        process.join()


def _wait(ranks: Sequence[BaseProcess], folder: Path) -> list[_Report]:
    """Until all ranks have ended, or one has failed and the others have saved.

    PyTorch's own `join` would wait for a rank that has failed but cannot exit, and for one that is dead
    while some child of it lives.
    """
    causes: list[_Report] = []
    deadline = math.inf
    while True:
        running = [process for process in ranks if process.exitcode is None]
        reports = [report for rank, process in enumerate(ranks) if (report := _report_on(rank, process, folder))]
        if not causes and any(report.kind < _Kind.ANOTHER_FAILED for report in reports):
            causes, deadline = reports, time.monotonic() + _SECONDS_TO_SAVE
            for process in running:
                process.terminate()  # as torchrun does. A rank that is training saves first
        has_all = all(
            process.exitcode is not None or (folder / f"report-{n}").exists() for n, process in enumerate(ranks)
        )
        if causes and (has_all or any(report.is_after_cut for report in reports)):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if not running or time.monotonic() > deadline:
            # A later death without a message is by the SIGTERM from here, and must not hide its cause.
            deaths = [report for report in reports if report.kind == _Kind.DEATH and report.message]
            return causes + deaths if causes else reports
        multiprocessing.connection.wait([process.sentinel for process in running], _POLL_SECONDS)


def _report_on(rank: int, process: BaseProcess, folder: Path) -> _Report | None:
    code, path = process.exitcode, folder / f"report-{rank}"  # in this order, as a rank reports before it exits
    if path.exists():
        return _Report(*json.loads(path.read_text()))
    if not code:
        return None
    if -code in STOP_SIGNALS:  # before training began or after it ended, so nothing is lost
        return _Report(rank, _Kind.DEATH, "", 128 - code)
    names = {number.value: number.name for number in signal.Signals}
    how = f"exited with {code}" if code > 0 else f"was killed by {names.get(-code, f'signal {-code}')}"
    return _Report(rank, _Kind.DEATH, f"Rank {rank} {how}, so the other ranks were ended too.\n", 1)


def _run_rank(rank: int, size: int, launcher: int, folder: Path, job: Callable[[], None]) -> None:
    import torch

    from samerun.distributed.connections import connections
    from samerun.storage import disk

    die_with_parent(launcher)
    end_on_stop_signals()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    os.environ[STORE_VARIABLE] = str(folder / "store")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))

    def report(error: BaseException) -> None:
        for stream in (sys.stdout, sys.stderr):  # the launcher may kill this process once it has the report
            with suppress(OSError, ValueError):
                stream.flush()
        with disk.replacing(folder / f"report-{rank}") as file:
            file.write_text(json.dumps(astuple(replace(_describe(rank, error), is_after_cut=connections.is_cut))))

    try:
        job()
    except (Exception, Stopped, KeyboardInterrupt) as error:
        report(error)


def _describe(rank: int, error: BaseException) -> _Report:
    from samerun.distributed.connections import is_lost_connection

    if isinstance(error, Stopped):
        return _Report(rank, _Kind.STOP, "", 128 + error.signal)
    if isinstance(error, KeyboardInterrupt):
        return _Report(rank, _Kind.ERROR, "", 128 + signal.SIGINT)
    kind = _Kind.LOST_CONNECTION if is_lost_connection(error) else _Kind.ERROR
    if isinstance(error, AnotherRankFailed):
        return _Report(rank, _Kind.ANOTHER_FAILED, f"{error}\n", 1)
    if message := out_of_memory(error):
        return _Report(rank, kind, f"Rank {rank}: {message}\n", 1)
    if isinstance(error, SamerunError):
        return _Report(rank, kind, f"{error}\n", error.exit_code)
    return _Report(rank, kind, f"Rank {rank} failed:\n{''.join(traceback.format_exception(error))}", 1)
