"""The worst rank's peak memory on each layout, beside `samerun plan`'s figure: `python -m benchmarks.memory`.

Each job starts, trains, saves, and then starts again from that checkpoint, trains and saves.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import torch

import samerun
from benchmarks import race
from benchmarks.workload import Workload
from samerun.config.layout import ParallelDims
from samerun.engine.runtime import Runtime
from samerun.tools.plan.activations import trace
from samerun.tools.plan.dry_run import start_dry_run
from samerun.tools.plan.memory import estimate

_MICRO_BATCHES_A_RANK = 4


def _parts(width: int, layout: str, run_dir: Path | None, steps: int) -> tuple[samerun.Task, samerun.Config]:
    workload = Workload(width=width, depth=14, vocabulary=2048, batch=1, length=64)
    task = samerun.Task(model=workload.model, train_data=workload.data(), loss=lambda model, batch: model(**batch))
    batch = {"size": _MICRO_BATCHES_A_RANK * ParallelDims.parse(layout).data_ranks, "micro": 1}
    settings = {"layout": layout, "batch": batch, "ema": {}, "clip": {"value": 1.0}, "run_dir": run_dir}
    return task, samerun.Config(duration="10 steps", stop_after=f"{steps} steps", **settings)


def _rank(rank: int, width: int, layout: str, folder: Path, steps: int, peaks: multiprocessing.Queue) -> None:
    race.become_rank(rank, ParallelDims.parse(layout).processes, folder / f"store-{steps}")
    task, config = _parts(width, layout, folder / "run", steps)
    Runtime.join(config)
    idle = race.forget_peak()
    samerun.Trainer(task, config, [samerun.Progress(quiet=True)]).fit()
    peaks.put(race.peak_bytes() - idle)


def _plan(width: int, layout: str, peaks: multiprocessing.Queue) -> None:
    task, config = _parts(width, layout, Path("run"), 1)
    with start_dry_run(task, config) as dry_run:
        ranks = estimate(dry_run, trace(dry_run))
    peaks.put(max(memory.on_device + memory.snapshot * (not torch.cuda.is_available()) for memory in ranks))


def _largest(function: object, jobs: list[tuple[object, ...]]) -> int:
    peaks = race.CONTEXT.Queue()
    processes = [race.CONTEXT.Process(target=function, args=(*job, peaks)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("A rank failed.")
    return max(peaks.get() for _ in processes)


def main(layouts: list[str], width: int) -> None:
    rows, first = [], None
    for layout in layouts:
        ranks = range(ParallelDims.parse(layout).processes)
        with tempfile.TemporaryDirectory() as folder:
            peak = max(_largest(_rank, [(r, width, layout, Path(folder), steps) for r in ranks]) for steps in (2, 3))
        first, planned = first or peak, _largest(_plan, [(width, layout)])
        rows.append(
            [layout, round(peak / 1e6), f"{peak / first:.2f}", round(planned / 1e6), f"{planned / peak - 1:+.0%}"]
        )
    parameters = sum(tensor.numel() for tensor in _parts(width, "single", None, 1)[0].model().parameters())
    print(f"{parameters:,} parameters, AdamW, EMA, {_MICRO_BATCHES_A_RANK} micro-batches a rank.\n")
    race.print_table(["Layout", "Peak MB above idle", f"Share of {layouts[0]}", "Planned MB", "Plan's error"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=["ddp=4", "fsdp=4", "single"])
    parser.add_argument("--width", type=int, default=768)
    main(**vars(parser.parse_args()))
