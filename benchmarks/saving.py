"""How long a save blocks training, against torch.save plus fsync of the same weights and AdamW state.

    python benchmarks/saving.py [--parameters 100e6] [--rounds 5] [--threads N] [--folder .]

The two take turns in one run. "Blocked" is the time that the loop spends in a save. "Slowed" is what the steps that
run beside the background writing take beyond the median of the other steps: on a CPU they share cores and memory
with it. A last save runs beside a loop that only reads the clock, whose longest gap shows any hold on the GIL.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from torch import nn

import samerun

LAYERS = 24
STEPS_A_ROUND = 20
QUIET_STEPS = 5


class Stopwatch(samerun.Hook):
    """A save lies between `after_step` and the yield."""

    step_ended = 0.0

    def after_step(self, event: samerun.Event) -> None:
        self.step_ended = time.perf_counter()


def is_saving() -> bool:
    return any(thread.name == "samerun-background" for thread in threading.enumerate())


def longest_gap_while_saving() -> float:
    longest, last = 0.0, time.perf_counter()
    while True:
        goes_on, now = is_saving(), time.perf_counter()
        longest, last = max(longest, now - last), now
        if not goes_on:
            return longest
        time.sleep(0.001)


def timed_step(steps: Iterator[samerun.Step], watch: Stopwatch) -> tuple[float, float]:
    """Seconds in the step itself, and after it."""
    started = time.perf_counter()
    next(steps)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return watch.step_ended - started, time.perf_counter() - watch.step_ended


def timed_torch_save(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> float:
    started = time.perf_counter()
    with path.open("wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return seconds


def measure(parameters: float, rounds: int, folder: Path) -> None:
    width, optimizers, watch = round((parameters / LAYERS) ** 0.5), [], Stopwatch()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(LAYERS)))

    def make_optimizer(groups: list[dict]) -> torch.optim.Optimizer:
        optimizers.append(torch.optim.AdamW(groups, 1e-4, fused=True))
        return optimizers[-1]

    data = torch.utils.data.TensorDataset(torch.randn(64, width), torch.randn(64, width))
    task = samerun.Task(model=model, train_data=data, criterion=nn.MSELoss(), optimizer=make_optimizer)
    config = samerun.Config(
        duration=f"{(rounds + 2) * STEPS_A_ROUND} steps",
        batch={"size": 8},
        run_dir=folder / "run",
        checkpoint={"every": f"{STEPS_A_ROUND} steps", "keep": 1},
    )
    steps = samerun.Trainer(task, config, [watch, samerun.Progress(quiet=True)]).steps()
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{count / 1e6:.1f}M parameters, {count * 12 / 1e6:.0f} MB of state, {torch.get_num_threads()} threads")
    print("round  torch.save s  blocked s  slowed s  steps beside it  usual step s")

    for _ in range(STEPS_A_ROUND - 1):
        next(steps)
    ratios = []
    for number in range(1, rounds + 1):
        _, blocked = timed_step(steps, watch)
        beside = []
        while is_saving() and len(beside) < STEPS_A_ROUND - 1 - QUIET_STEPS:
            beside.append(sum(timed_step(steps, watch)))
        note = "  (the save outlasted these steps)" * is_saving()
        longest_gap_while_saving()
        plain = timed_torch_save(model, optimizers[-1], folder / "plain.pt")
        usual = median(sum(timed_step(steps, watch)) for _ in range(STEPS_A_ROUND - 1 - len(beside)))
        slowed = sum(beside) - usual * len(beside)
        print(f"{number:5}  {plain:12.3f}  {blocked:9.3f}  {slowed:8.3f}  {len(beside):15}  {usual:12.3f}{note}")
        ratios.append((blocked / plain, (blocked + max(slowed, 0)) / plain))
    next(steps)
    gap = longest_gap_while_saving()

    for name, values in zip(("blocked", "blocked + slowed"), zip(*ratios, strict=True), strict=True):
        print(f"{name} / torch.save: median {median(values):.2f}, from {min(values):.2f} to {max(values):.2f}")
    print(f"longest that Python could not run during a background save: {gap * 1000:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parameters", type=float, default=100e6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for training")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory(dir=arguments.folder, prefix=".saving-") as temporary:
        measure(arguments.parameters, arguments.rounds, Path(temporary))
