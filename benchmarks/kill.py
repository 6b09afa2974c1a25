"""Breaks `samerun train` at random, and checks that no finished step is lost and every run ends like the unbroken one.

    python -m benchmarks.kill [--faults 200] [--seed 0]

Runs on single, ddp=2, ddp=3, fsdp=2 and ddp=2 on S3 take turns. Each has dropout, BatchNorm, random augmentation, a
loader worker, frozen weights and an EMA, and is broken and started again until it finishes. The faults are:

- SIGKILL to the whole job, its launcher or one rank. Half are aimed at a save.
- SIGHUP to the job, and Ctrl-C to a job whose output goes into a pipe that has closed.
- An error on one rank: in its loader, in a hook, in an evaluation, or in the loss.

Signals come at any time from the start of the process on. The seed fixes the faults and their delays; just where a
signal lands also depends on the machine.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from multiprocessing.context import ForkServerContext
from pathlib import Path

import fsspec
import psutil
import torch
from torch import Tensor, nn

import samerun
from benchmarks import s3
from samerun import cli
from samerun.checkpoint.store import Store, find_checkpoint
from samerun.config.layout import ParallelDims
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import listing
from samerun.paths import as_path, is_url

PLACES = "single", "ddp=2", "ddp=3", "fsdp=2", "ddp=2 on S3"
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGHUP": signal.SIGHUP, "closed pipe": signal.SIGINT}
ERRORS = {"loader": 60, "hook": 12, "evaluation": 6, "loss": 12}
"""Each with the number of calls among which one raises."""
SETTINGS = {
    "task": f"{Path(__file__).resolve()}:task",
    "hooks": [f"{Path(__file__).resolve()}:Witness"],
    "optimizer": {"freeze": ["0.weight"]},
    "duration": "24 steps",
    "batch": {"size": 12, "micro": 4},
    "data": {"workers": 1},
    "schedule": {"name": "cosine", "warmup": "4 steps"},
    "ema": {"decay": 0.9},
    "eval": {"every": "10 steps"},
    "log": {"every": "2 steps"},
    "checkpoint": {"every": "3 steps", "keep": 2},
}
PATIENCE_SECONDS = 200


_calls = Counter[str]()


def pass_through(place: str) -> None:
    """Raises if $FAULT names this place, this rank and this call."""
    _calls[place] += 1
    if os.environ.get("FAULT") == f"{place} {os.environ.get('RANK', 0)} {_calls[place]}":
        raise ZeroDivisionError(f"The fault in the {place}")


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self, size: int, place: str) -> None:
        self.points, self.place = torch.randn(size, 8), place

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pass_through(self.place)
        return self.points[index] + 0.1 * torch.randn(8), self.points[index, :4].argmax()


class Witness(samerun.Hook):
    """Notes each finished step in a file of its own, and has state that a step too many or too few would change."""

    def __init__(self) -> None:
        self.total = torch.zeros((), dtype=torch.float64)

    def after_step(self, event: samerun.Event) -> None:
        with Path("finished").open("a") as file:
            file.write(f"{event.step}\n")
        pass_through("hook")
        self.total += event.metrics["loss"]

    def state_dict(self) -> dict[str, Tensor]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.total = state["total"]


def criterion(output: Tensor, target: Tensor) -> Tensor:
    pass_through("loss")
    return nn.functional.cross_entropy(output, target)


def task() -> samerun.Task:
    return samerun.Task(
        model=lambda: nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 4)),
        train_data=NoisyPoints(50, "loader"),
        val_data=NoisyPoints(11, "evaluation"),
        criterion=criterion,
    )


class Run:
    """A run folder, and the command that trains in it."""

    def __init__(self, context: ForkServerContext, folder: Path, place: str) -> None:
        self.layout, _, store = place.partition(" on ")
        self._context, self._folder = context, folder
        self.run_dir = as_path(f"{s3.BUCKET}/{folder.name}") if store else folder / "run"
        self.sessions: set[int] = set()
        folder.mkdir()
        (folder / "train.json").write_text(json.dumps(SETTINGS | {"layout": self.layout, "run_dir": str(self.run_dir)}))

    def start(self, fault: str = "") -> None:
        self._stale = self._partial_folders()
        (self._folder / "finished").write_text("")
        self._process = self._context.Process(target=_train, args=(self._folder, os.environ | {"FAULT": fault}))
        self._process.start()
        self.sessions.add(self._process.pid)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.is_alive() and not condition():
            if time.monotonic() > deadline:
                self.kill("job", 0)
                raise TimeoutError(f"The command hangs:\n{self._output()}")
            time.sleep(0.001)

    def kill(self, target: str, rank: int, number: int = signal.SIGKILL) -> None:
        """The launcher stands in for a target that does not exist yet."""
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if not self._process.is_alive():
                return
            pid = self._process.pid
            if target == "job" and os.getpgid(pid) == pid:
                os.killpg(pid, number)
            elif target == "rank" and (ranks := psutil.Process(pid).children()):
                ranks[rank % len(ranks)].send_signal(number)
            else:
                os.kill(pid, number)

    def has_finished(self, fault: str = "") -> bool:
        """Waits for the command. False if the fault ended it."""
        self.wait_until(lambda: False)
        code, number = self._process.exitcode, SIGNALS.get(fault, 0)
        sign = "was killed by SIGKILL" if fault == "SIGKILL" else f"ZeroDivisionError: The fault in the {fault}"
        if code not in (0, -number, 128 + number) and sign not in self._output():
            raise RuntimeError(f"After the fault {fault!r}, the command failed with {code}:\n{self._output()}")
        return code == 0

    def lost_steps(self) -> int:
        finished = max(map(int, (self._folder / "finished").read_text().split()), default=0)
        return max(0, finished - max(Store(self.run_dir).steps(), default=0))

    def is_saving(self) -> bool:
        """Whether this start has left a checkpoint half written or half deleted."""
        return bool(self._partial_folders() - self._stale)

    def result(self) -> dict[str, object]:
        """The last checkpoint's step and every tensor in it, and the log without its timing."""
        last = find_checkpoint(self.run_dir, "The run", CpuGroup())
        tensors = {name: last.read(name).numpy().tobytes() for name in last.manifest["tensors"]}
        lines = map(json.loads, (self.run_dir / "metrics.jsonl").read_text().splitlines())
        assert tensors
        log = [{name: value for name, value in line.items() if not name.startswith("speed/")} for line in lines]
        return {"step": last.step} | tensors | {f"line {number} of the log": line for number, line in enumerate(log, 1)}

    def _partial_folders(self) -> set[tuple[str, object]]:
        files, folder = fsspec.url_to_fs(f"{self.run_dir}/checkpoints", use_listings_cache=False)
        with suppress(FileNotFoundError):
            entries = files.ls(folder, detail=True)
            return {(e["name"], e.get("created") or e["LastModified"]) for e in entries if "/.partial-" in e["name"]}
        return set()

    def _output(self) -> str:
        return (self._folder / "output").read_text()


def _train(folder: Path, environ: dict[str, str]) -> None:
    os.setsid()
    os.chdir(folder)
    os.environ.update(environ, TMPDIR=str(folder))  # a killed job cannot tidy up
    tempfile.tempdir = None
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    if environ["FAULT"] == "closed pipe":
        reading, output = os.pipe()
        os.close(reading)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # In the command's first instants Python would raise KeyboardInterrupt anywhere, and exit as it sees fit.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    multiprocessing.set_start_method("fork", force=True)  # not the fork server that this process came from
    sys.argv = ["samerun", "train", "train.json"]
    cli.main()


def break_once(run: Run, fault: str, chance: random.Random, whole_seconds: float) -> None:
    ranks = ParallelDims.parse(run.layout).processes
    rank, fraction, later_saves = chance.randrange(ranks), chance.random(), chance.randrange(3)
    if fault in ERRORS:
        run.start(f"{fault} {rank} {1 + int(fraction * ERRORS[fault])}")
        return
    target = chance.choice(["job", "launcher", "rank"][: 2 + (ranks > 1)]) if fault == "SIGKILL" else "job"
    is_aimed = chance.random() < 0.5
    run.start(fault)
    if is_aimed:
        for _ in range(later_saves):
            run.wait_until(run.is_saving)
            run.wait_until(lambda: not run.is_saving())
        run.wait_until(run.is_saving)
    save_seconds = 0.2 if is_url(run.run_dir) else 0.01
    due = time.monotonic() + 0.02 * (not is_aimed) + fraction * (save_seconds if is_aimed else 0.7 * whole_seconds)
    run.wait_until(lambda: time.monotonic() >= due)
    run.kill(target, rank, SIGNALS[fault])


def count_survivors(sessions: set[int]) -> int:
    def survivors() -> int:
        count = 0
        for process in psutil.process_iter(["status"]):
            with suppress(ProcessLookupError):
                count += os.getsid(process.pid) in sessions and process.info["status"] != psutil.STATUS_ZOMBIE
        return count

    deadline = time.monotonic() + 30
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.05)
    return survivors()


def measure(context: ForkServerContext, folder: Path, faults: int, seed: int, most_a_run: int = 8) -> Counter[str]:
    chance, counts, sessions, unbroken = random.Random(seed), Counter[str](), set[int](), {}
    for number, place in enumerate(cycle(PLACES)):
        if counts["faults"] >= faults:
            break
        if place not in unbroken:
            run = Run(context, folder / f"unbroken-{number}", place)
            run.start()
            started = time.monotonic()
            assert run.has_finished()
            unbroken[place] = time.monotonic() - started, run.result()
        seconds, expected = unbroken[place]
        run, history = Run(context, folder / f"broken-{number}", place), []
        for _ in range(min(most_a_run, faults - counts["faults"])):
            fault = chance.choice(["SIGKILL", "SIGKILL", *SIGNALS, *ERRORS])
            history.append(fault)
            break_once(run, fault, chance, seconds)
            if run.has_finished(fault):
                break
            counts.update(
                ["faults", f"on {place}", fault] + ["during a save"] * (fault == "SIGKILL" and run.is_saving())
            )
            if fault != "SIGKILL" and (fault, place) != ("loss", "fsdp=2"):  # that is in the middle of a sharded pass
                counts["steps lost"] += run.lost_steps()
        else:
            run.start()
            assert run.has_finished()
        found = run.result()
        if differing := [name for name in expected | found if found.get(name) != expected.get(name)]:
            print(
                f"Run {number}, on {place}, differs after {', '.join(history)}: in {listing(differing, 4)}.", flush=True
            )
        counts.update(["runs"] + ["runs that differ"] * bool(differing))
        sessions |= run.sessions
    counts["processes left"] = count_survivors(sessions)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    context = multiprocessing.get_context("forkserver")
    layouts = ["samerun.parallel.ddp", "samerun.parallel.fsdp"]
    context.set_forkserver_preload(
        ["psutil", "s3fs", "torch._dynamo", "samerun.cli.app", "samerun.engine.trainer", *layouts]
    )
    started = time.monotonic()
    with s3.server(), tempfile.TemporaryDirectory() as folder:
        counts = measure(context, Path(folder), options.faults, options.seed)
    failures = "runs that differ", "steps lost", "processes left"
    for name in ("faults", *(f"on {place}" for place in PLACES), *SIGNALS, *ERRORS, "during a save", "runs", *failures):
        print(f"{name:20}{counts[name]:5}")
    print(f"{'seconds':20}{time.monotonic() - started:5.0f}")
    sys.exit(any(counts[name] for name in failures))


if __name__ == "__main__":
    main()
