"""Runs a job on the ranks of a layout: here, under another launcher, or in processes that PyTorch starts."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun.config.layout import Factors
from samerun.errors import SamerunError, Stopped, TrainingError
from samerun.processes import STOP_SIGNALS, STORE_VARIABLE, Launch, exit_with_parent

_GRACE_SECONDS = 0.5


def run_on_ranks(layout: str, job: Callable[[], None]) -> None:
    """`job` must pickle. However many ranks fail, one error is shown: the first."""
    processes = Factors.parse(layout).processes
    if processes == 1 or Launch.find().is_external:
        job()
        return
    import torch._dynamo
    import torch.multiprocessing

    import samerun.trainer  # noqa: F401  (forked ranks share these imports, which take seconds)

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
        # Forking is safe, since this process has run no user code and no kernel, and has not touched CUDA.
        ranks = torch.multiprocessing.start_processes(
            _run_rank,
            (processes, os.getpid(), Path(folder), job),
            processes,
            join=False,
            start_method="fork" if sys.platform == "linux" else "spawn",
        )
        _supervise(ranks, Path(folder))


def _supervise(ranks: Any, folder: Path) -> None:
    from torch.multiprocessing import ProcessExitedException

    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        for process in ranks.processes:
            if process.exitcode is None:
                os.kill(process.pid, number)

    before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        while not ranks.join(grace_period=_GRACE_SECONDS):
            pass
    except ProcessExitedException as failure:
        if -failure.exit_code in STOP_SIGNALS:  # before training began or after it ended, so nothing is lost
            raise Stopped(-failure.exit_code) from None
        if not (folder / f"report-{failure.error_index}").exists():
            how = f"was killed by {failure.signal_name}" if failure.signal_name else f"exited with {failure.exit_code}"
            raise TrainingError(f"Rank {failure.error_index} {how}, so the other ranks were ended too.") from None
    finally:
        for process in ranks.processes:
            process.kill()
            process.join()
        for number, handler in before.items():
            signal.signal(number, handler)
    if reports := sorted(json.loads(path.read_text()) for path in folder.glob("report-*")):
        _, message, exit_code = next((report for report in reports if report[1]), reports[0])
        print(message, end="", file=sys.stderr, flush=True)
        sys.exit(exit_code)


def _run_rank(rank: int, size: int, launcher: int, folder: Path, job: Callable[[], None]) -> None:
    import torch

    exit_with_parent(launcher)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    os.environ[STORE_VARIABLE] = str(folder / "store")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    try:
        job()
    except Stopped as stop:
        _report(folder, rank, "", 128 + stop.signal)  # and exit with 0, so that no other rank is hurried
    except SamerunError as error:
        _report(folder, rank, f"{error}\n", error.exit_code)
        sys.exit(1)
    except Exception:
        _report(folder, rank, f"Rank {rank} failed:\n{traceback.format_exc()}", 1)
        sys.exit(1)


def _report(folder: Path, rank: int, message: str, exit_code: int) -> None:
    partial = folder / f"partial-{rank}"
    partial.write_text(json.dumps([time.time(), message, exit_code]))
    partial.rename(folder / f"report-{rank}")
