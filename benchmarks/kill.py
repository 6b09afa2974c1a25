"""Kills `samerun train` at random moments, and checks that every run still ends bit for bit like the unbroken one.

    python benchmarks/kill.py [--kills 200] [--seed 0]

Runs on single, ddp=2 and ddp=3 take turns. Each has dropout, BatchNorm, random augmentation, a loader worker and an
EMA, and is killed and started again until it finishes. SIGKILL goes to the whole job, its launcher or one rank. Half
of the kills are aimed at a save, and the rest come at any time from the start of the process on. The seed fixes the
delays and targets; just where a kill lands also depends on the machine.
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

import psutil
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import samerun
from samerun import cli

LAYOUTS = "single", "ddp=2", "ddp=3"
SETTINGS = {
    "task": f"{Path(__file__).resolve()}:task",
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


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self, size: int) -> None:
        self.points = torch.randn(size, 8)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.points[index] + 0.1 * torch.randn(8), self.points[index, :4].argmax()


def task() -> samerun.Task:
    return samerun.Task(
        model=lambda: nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2), nn.Linear(64, 4)),
        train_data=NoisyPoints(50),
        val_data=NoisyPoints(11),
        criterion=nn.CrossEntropyLoss(),
    )


class Run:
    """A run folder, and the command that trains in it."""

    def __init__(self, context: ForkServerContext, folder: Path, layout: str) -> None:
        self._context, self._folder, self.run_dir = context, folder, folder / "run"
        self.sessions: set[int] = set()
        folder.mkdir()
        (folder / "train.json").write_text(json.dumps(SETTINGS | {"layout": layout, "run_dir": "run"}))

    def start(self) -> None:
        self._stale = self._partial_folders()
        self._process = self._context.Process(target=_train, args=(self._folder,))
        self._process.start()
        self.sessions.add(self._process.pid)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._process.is_alive() and not condition():
            if time.monotonic() > deadline:
                self.kill("job", 0)
                raise TimeoutError(f"The command hangs:\n{self._output()}")
            time.sleep(0.001)

    def kill(self, target: str, rank: int) -> None:
        """The launcher stands in for a target that does not exist yet."""
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if not self._process.is_alive():
                return
            pid = self._process.pid
            if target == "job" and os.getpgid(pid) == pid:
                os.killpg(pid, signal.SIGKILL)
            elif target == "rank" and (ranks := psutil.Process(pid).children()):
                ranks[rank % len(ranks)].kill()
            else:
                self._process.kill()

    def has_finished(self) -> bool:
        """Waits for the command. False if a kill ended it."""
        self.wait_until(lambda: False)
        code = self._process.exitcode
        if code not in (0, -signal.SIGKILL) and "was killed by SIGKILL" not in self._output():
            raise RuntimeError(f"The command failed with {code}:\n{self._output()}")
        return code == 0

    def is_saving(self) -> bool:
        """Whether this start has left a checkpoint half written or half deleted."""
        return bool(self._partial_folders() - self._stale)

    def result(self) -> tuple[str, dict[str, bytes], list[dict[str, object]]]:
        """The last checkpoint's name and every tensor in it, and the log without its timing."""
        last = max(self.run_dir.glob("checkpoints/step-*"))
        tensors = {
            f"{path.name}/{name}": tensor.numpy().tobytes()
            for path in last.glob("*.safetensors")
            for name, tensor in load_file(path).items()
        }
        lines = map(json.loads, (self.run_dir / "metrics.jsonl").read_text().splitlines())
        assert tensors
        return last.name, tensors, [{k: v for k, v in line.items() if not k.startswith("speed/")} for line in lines]

    def _partial_folders(self) -> set[tuple[str, int]]:
        found = set()
        with suppress(FileNotFoundError):
            for path in self.run_dir.glob("checkpoints/.partial-*"):
                found.add((path.name, path.stat().st_ctime_ns))
        return found

    def _output(self) -> str:
        return (self._folder / "output").read_text()


def _train(folder: Path) -> None:
    os.setsid()
    os.environ["TMPDIR"], tempfile.tempdir = str(folder), None  # a killed job cannot tidy up
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)  # not the fork server that this process came from
    sys.argv = ["samerun", "train", str(folder / "train.json")]
    cli.main()


def kill_once(run: Run, chance: random.Random, targets: list[str], whole_seconds: float) -> None:
    target, rank, is_aimed, share = chance.choice(targets), chance.randrange(6), chance.random() < 0.5, chance.random()
    later_saves = chance.randrange(3)
    run.start()
    if is_aimed:
        for _ in range(later_saves):
            run.wait_until(run.is_saving)
            run.wait_until(lambda: not run.is_saving())
        run.wait_until(run.is_saving)
    due = time.monotonic() + share * (0.01 if is_aimed else 0.7 * whole_seconds)
    run.wait_until(lambda: time.monotonic() >= due)
    run.kill(target, rank)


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


def measure(context: ForkServerContext, folder: Path, kills: int, seed: int, most_a_run: int = 10) -> Counter[str]:
    chance, counts, sessions, unbroken = random.Random(seed), Counter[str](), set[int](), {}
    for number, layout in enumerate(cycle(LAYOUTS)):
        if counts["kills"] >= kills:
            break
        if layout not in unbroken:
            run = Run(context, folder / layout, layout)
            run.start()
            started = time.monotonic()
            assert run.has_finished()
            unbroken[layout] = time.monotonic() - started, run.result()
        seconds, expected = unbroken[layout]
        run = Run(context, folder / f"killed-{number}", layout)
        for _ in range(min(most_a_run, kills - counts["kills"])):
            kill_once(run, chance, ["job", "launcher"] + ["rank"] * (layout != "single"), seconds)
            if run.has_finished():
                break
            counts.update(["kills", f"kills on {layout}"] + ["kills during a save"] * run.is_saving())
        else:
            run.start()
            assert run.has_finished()
        counts.update(["runs"] + ["runs that differ"] * (run.result() != expected))
        sessions |= run.sessions
    counts["processes left"] = count_survivors(sessions)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["psutil", "torch._dynamo", "samerun.cli.app", "samerun.trainer", "samerun.layouts.ddp"]
    )
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        counts = measure(context, Path(folder), options.kills, options.seed)
    kinds = "kills", *(f"kills on {layout}" for layout in LAYOUTS), "kills during a save"
    for name in (*kinds, "runs", "runs that differ", "processes left"):
        print(f"{name:20}{counts[name]:5}")
    print(f"{'seconds':20}{time.monotonic() - started:5.0f}")
    sys.exit(1 if counts["runs that differ"] or counts["processes left"] else 0)


if __name__ == "__main__":
    main()
