"""How long it takes from a rank's death to the checkpoint that the others save, against an ordinary save.

    python -m benchmarks.rescue [--parameters 10e6] [--rounds 5] [--stores disk SeaweedFS]

Each round is a launch that makes one ordinary save and waits for it, trains a step, and loses a rank in the next
backward pass. The ranks take turns to die, from rank 0 on.
"""

import argparse
import os
import signal
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

import samerun
from benchmarks import s3
from benchmarks.jobs import STORES, Job, fork_server
from samerun.config.layout import ParallelDims

_LAYERS = 8


class Stopwatch(samerun.Hook):
    """Ordinary saves come at the even steps."""

    _has_saved, _step_ended = False, 0.0

    def after_step(self, event: samerun.Event) -> None:
        self._step_ended = time.time()

    def after_save(self, event: samerun.Event) -> None:
        self._has_saved = True
        if event.trainer.rank == 0:
            Path("save").write_text(str(time.time() - self._step_ended))

    def before_backward(self, event: samerun.Event) -> None:
        if self._has_saved and event.step % 2 == 0 and os.environ["VICTIM"] == str(event.trainer.rank):
            Path("death").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)


def task(width: int) -> samerun.Task:
    return samerun.Task(
        model=lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS))),
        blocks=list,
        train_data=torch.utils.data.TensorDataset(torch.randn(48, width), torch.randn(48, width)),
        criterion=nn.MSELoss(),
    )


def one_round(job: Job, victim: int, step: int) -> tuple[float, float, float]:
    """Seconds for the ordinary save, from the death to the checkpoint of `step`, and from the death to the exit."""
    death = job.folder / "death"
    death.unlink(missing_ok=True)
    job.start(variables={"VICTIM": str(victim)})
    job.wait_until(death.exists)
    job.wait_until(lambda: job.saved_step() == step, poll_seconds=0.05)
    saved_at = time.time()
    job.wait()
    ended_at = time.time()
    if job.saved_step() != step:
        raise RuntimeError(f"Step {step} was not saved:\n{job.output}")
    died_at = float(death.read_text())
    return float((job.folder / "save").read_text()), saved_at - died_at, ended_at - died_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parameters", type=float, default=10e6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=["disk", "SeaweedFS"])
    options = parser.parse_args()
    if "SeaweedFS" in options.stores:
        s3.require_weed()
    context, width = fork_server(), round((options.parameters / _LAYERS) ** 0.5)
    settings = {
        "task": "benchmarks.rescue:task",
        "task_args": {"width": width},
        "hooks": ["benchmarks.rescue:Stopwatch"],
    }
    settings |= {"duration": "1000 steps", "batch": {"size": 24, "micro": 2}, "checkpoint": {"every": "2 steps"}}
    print(f"A checkpoint has {_LAYERS * width**2 * 12 / 1e6:.0f} MB. Seconds, as the median and the longest:\n")
    print("| Layout | Store | An ordinary save | From the death to the checkpoint | To the job's exit |")
    print("|---|---|---|---|---|")
    for store in options.stores:
        with STORES[store](), tempfile.TemporaryDirectory() as folder:
            for layout in "ddp=3", "ddp=2,fsdp=2":
                ranks = ParallelDims.parse(layout).processes
                job = Job(context, Path(folder, f"ranks-{ranks}"), settings | {"layout": layout}, store != "disk")
                rounds = [one_round(job, number % ranks, 3 + 2 * number) for number in range(options.rounds)]
                cells = [f"{median(seconds):.2f}, {max(seconds):.2f}" for seconds in zip(*rounds, strict=True)]
                print(f"| `{layout}` | {store} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
