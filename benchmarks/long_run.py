"""Whether a run gets slower to resume, or grows in memory, as it gets long.

    python benchmarks/long_run.py [--steps 100000] [--rounds 15]

A tiny model trains on a shuffled map-style dataset, with an EMA, evaluations and checkpoints. A resume is timed from
making the Trainer to the end of its first step, in turns at step 100 and at the last step.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from torch import Tensor, nn

import samerun

EARLY_STEP = 100


class Lines(torch.utils.data.Dataset):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        point = torch.full((4,), index / self.size)
        return point, 1 - point


def make_trainer(run_dir: Path, steps: int, stop_after: int | None = None) -> samerun.Trainer:
    task = samerun.Task(
        model=lambda: nn.Linear(4, 4), train_data=Lines(1_000_000), val_data=Lines(8), criterion=nn.MSELoss()
    )
    config = samerun.Config(
        duration=f"{2 * steps} steps",
        stop_after=stop_after and f"{stop_after} steps",
        batch={"size": 4},
        ema={"decay": 0.99},
        eval={"every": "500 steps"},
        checkpoint={"every": "500 steps"},
        run_dir=run_dir,
    )
    return samerun.Trainer(task, config, [samerun.Progress(quiet=True)])


def timed_resume(run_dir: Path, steps: int) -> float:
    started = time.perf_counter()
    for _ in make_trainer(run_dir, steps).steps():
        return time.perf_counter() - started  # leaving the loop saves nothing
    raise AssertionError("the run has no step left")


def measure(steps: int, rounds: int, folder: Path) -> None:
    make_trainer(folder / "late", steps, EARLY_STEP).fit()
    shutil.copytree(folder / "late", folder / "early")
    for step in make_trainer(folder / "late", steps, steps).steps():
        if step.number % (steps // 10) == 0:
            print(f"step {step.number:7}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB resident", flush=True)

    times = [[timed_resume(folder / name, steps) * 1000 for name in ("early", "late")] for _ in range(rounds)]
    for number, values in zip((EARLY_STEP, steps), zip(*times, strict=True), strict=True):
        print(f"resume at step {number}: median {median(values):.1f} ms, from {min(values):.1f} to {max(values):.1f}")
    print(f"late / early: median {median(late / early for early, late in times):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        measure(arguments.steps, arguments.rounds, Path(temporary))
