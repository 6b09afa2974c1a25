"""Times training loops side by side.

Each contender runs in its own processes, and they take turns: one does a few steps while the others sleep.
A ratio is taken within each round, so a machine whose speed drifts affects both of its sides alike.
"""

import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.profiles import StepProfile
from samerun.device import memory
from samerun.distributed.launch import STORE_VARIABLE
from samerun.distributed.processes import exit_with_parent

_WARM_UP_STEPS = 4
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "samerun.engine.trainer"])


@dataclass(frozen=True)
class Contender:
    train: Callable[["Pacer"], None]
    processes: int = 1
    warms_up_early: bool = False
    """While the others do, which spares the time of compiling one after another."""
    is_profiled: bool = False
    """For one more step, after the timed ones."""


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)
    """In each round, the time of a step, or of a unit if the contender counts its work in units."""
    loss: float = 0.0
    peak_bytes: int = 0
    """Of the worst rank, above what it used before its first step: resident memory, or allocated on a GPU."""
    failure: str = ""
    profile: str = ""
    """A table of where one step's time went, if that was asked for."""

    def speed_over(self, other: "Record", scale: float = 1.0) -> str:
        """The median over rounds, and the quartiles."""
        ratios = [scale * theirs / ours for ours, theirs in zip(self.seconds, other.seconds, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return f"{median:.2f} ({low:.2f}-{high:.2f})"

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


def race(contenders: Mapping[str, Contender], rounds: int, steps_a_round: int) -> dict[str, Record]:
    records = race_on(contenders, rounds, steps_a_round, seconds=math.inf)
    if failures := [f"{name} failed:\n{record.failure}" for name, record in records.items() if record.failure]:
        raise RuntimeError("\n".join(failures))
    return records


def race_on(
    contenders: Mapping[str, Contender],
    rounds: int,
    steps_a_round: int,
    seconds: float,
    report: Callable[[str, Record], None] = lambda name, record: None,
) -> dict[str, Record]:
    """A contender that fails, or is still warming up after `seconds`, drops out. Its record tells why.

    `report` is called each time that a record has changed.
    """
    records, pipes, processes = {name: Record() for name in contenders}, {}, {name: [] for name in contenders}

    def begin_turn(name: str, steps: int, is_profiled: bool = False) -> None:
        for pipe in pipes[name]:
            pipe.send((steps, is_profiled))

    def end_turn(name: str, deadline: float, is_timed: bool = False) -> None:
        record, replies = records[name], [_reply(pipe, deadline) for pipe in pipes[name]]
        if failure := next((reply for reply in replies if isinstance(reply, str)), None):
            record.failure = failure
            _end(processes[name])
        elif replies[0].profile:
            record.profile = replies[0].profile
        else:
            record.loss, record.peak_bytes = replies[0].loss, max(reply.peak_bytes for reply in replies)
            record.seconds += [max(reply.seconds for reply in replies)] * is_timed
        report(name, record)

    with tempfile.TemporaryDirectory() as folder:
        try:
            deadline = time.monotonic() + seconds
            for number, name in enumerate(sorted(contenders, key=lambda name: not contenders[name].warms_up_early)):
                ends = [CONTEXT.Pipe() for _ in range(contenders[name].processes)]
                pipes[name] = [ours for ours, _ in ends]
                for rank, (_, theirs) in enumerate(ends):
                    arguments = contenders[name], rank, Path(folder) / str(number), theirs
                    processes[name].append(CONTEXT.Process(target=_contend, args=arguments))
                    processes[name][-1].start()
                    theirs.close()
                begin_turn(name, _WARM_UP_STEPS)
                if not contenders[name].warms_up_early:
                    end_turn(name, deadline)
            for name in [name for name, contender in contenders.items() if contender.warms_up_early]:
                end_turn(name, deadline)
            order, shuffler = list(contenders), random.Random(0)
            for _ in range(rounds):
                shuffler.shuffle(order)
                for name in [name for name in order if not records[name].failure]:
                    time.sleep(0.02)  # until the last contender's threads have stopped spinning
                    begin_turn(name, steps_a_round)
                    end_turn(name, time.monotonic() + seconds, is_timed=True)
            for name in [name for name in contenders if contenders[name].is_profiled and not records[name].failure]:
                begin_turn(name, 1, is_profiled=True)
                end_turn(name, time.monotonic() + seconds)
        finally:
            for started in processes.values():
                _end(started)
    return records


def _reply(pipe: Connection, deadline: float) -> Any:
    try:
        is_there = pipe.poll(None if deadline == math.inf else max(0.0, deadline - time.monotonic()))
        return pipe.recv() if is_there else "It ran out of time."
    except (EOFError, ConnectionError):
        return "Its process died."


def _end(processes: list[Any]) -> None:
    for process in processes:
        process.kill()
        process.join()


def forget_peak() -> int:
    """Start measuring peak memory, and give what is in use now."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss


def peak_bytes() -> int:
    return memory.peak_bytes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def become_rank(rank: int, processes: int, store: Path) -> None:
    exit_with_parent(os.getppid())
    if processes > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
        os.environ |= {STORE_VARIABLE: str(store), "GLOO_SOCKET_IFNAME": "lo"}
        torch.set_num_threads(max(1, torch.get_num_threads() // processes))
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)


class _Turn(NamedTuple):
    seconds: float
    """For each unit of work."""
    loss: float
    peak_bytes: int
    profile: str


class Pacer:
    """A contender calls this after each step. It returns when the contender's next step is due."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._on_gpu = pipe, torch.cuda.is_available()
        self._begin_turn()
        self.start_measuring()

    def start_measuring(self) -> None:
        """A contender that imports a large library calls this afterwards, to leave that out of its memory."""
        self._idle_bytes = forget_peak()

    def __call__(self, loss: torch.Tensor, units: float = 1.0) -> None:
        """`units` is the step's work, for loops whose steps differ in it."""
        self._left, self._units = self._left - 1, self._units + units
        if self._left == self._steps:
            torch.cuda.synchronize()
            self._start_clock()
        if self._left == 0:
            value = float(loss.detach())
            if self._on_gpu:
                torch.cuda.synchronize()
            seconds, peak = (time.perf_counter() - self._started) / self._units, peak_bytes() - self._idle_bytes
            reply = _Turn(seconds, value, peak, self._profiler.finish() if self._profiler else "")
            if self._on_gpu:
                torch.cuda.empty_cache()  # for the next contender
            self._pipe.send(reply)
            self._begin_turn()

    def _begin_turn(self) -> None:
        """On a GPU a turn has one more step, which is not timed, to take its memory back."""
        self._steps, self._is_profiled = self._pipe.recv()
        self._left, self._units = self._steps + self._on_gpu, 0.0
        if not self._on_gpu:
            self._start_clock()

    def _start_clock(self) -> None:
        self._profiler = StepProfile() if self._is_profiled else None
        self._units, self._started = 0.0, time.perf_counter()


def _contend(contender: Contender, rank: int, folder: Path, pipe: Connection) -> None:
    folder.mkdir(exist_ok=True)
    multiprocessing.set_start_method("fork", force=True)  # for loaders' workers
    os.chdir(folder)  # the peers write logs where they run
    become_rank(rank, contender.processes, folder / "store")
    with (folder / f"output-{rank}").open("w") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
        try:
            contender.train(Pacer(pipe))
        except Exception:
            pipe.send(traceback.format_exc())


def markdown_table(header: list[str], rows: list[list[Any]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    print(markdown_table(header, rows), flush=True)
