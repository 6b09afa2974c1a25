"""samerun beside a plain loop, a hand-tuned one, Lightning and Trainer, in bf16 on one GPU: `python -m benchmarks.gpu`.

It needs no network. Whatever fails is reported at the end, and the rest is still measured. Each result is written as
it comes, so a machine that is taken away leaves what it had measured.
"""

import argparse
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import loops
from benchmarks.gpu_work import Adapting, Classifying, Pretraining
from benchmarks.race import Contender, Pacer, Record, markdown_table, race_on
from samerun.device.flops import peak_flops

WORKS = {"gpt": Pretraining(), "lora": Adapting(), "resnet": Classifying()}
SMALL_WORKS = {
    "gpt": Pretraining(width=32, depth=2, vocabulary=3000, batch=2, length=32),
    "lora": Adapting(width=64, depth=2, vocabulary=3000, length=64),
    "resnet": Classifying(layers=(2,), channels=(4,), batch=4, side=16, workers=1),
}
PLAIN, TUNED, LIGHTNING, TRAINER = "plain loop", "hand-tuned, compiled", "Lightning", "Transformers' Trainer"
TARGETS = {
    "gpt": {TUNED: 0.97, PLAIN: 1.0, LIGHTNING: 1.0, TRAINER: 1.0, "MFU": 0.4},
    "lora": {TRAINER: 1.3, "tokens a second": 12_500},
    "resnet": {TUNED: 0.97},
}
"""For one H100. With a loop's name, it is samerun's speed over that loop's."""
_ROUNDS, _STEPS_A_ROUND = 4, 4
_LOSS_TOLERANCE = 0.1


def with_samerun(work: Any, tick: Pacer) -> None:
    task, settings = work.for_samerun()
    loops.run_samerun(task, {"batch": {"size": work.batch}, "precision": "bf16", "compile": True} | settings, tick)


def measure(work: Any, seconds: float, report: Callable[[str, Record], None]) -> dict[str, Record]:
    contenders = {
        "samerun": Contender(partial(with_samerun, work), warms_up_early=True, is_profiled=True),
        TRAINER: Contender(partial(loops.with_transformers, work)),
        TUNED: Contender(partial(loops.hand_tuned, work, True), warms_up_early=True, is_profiled=True),
        PLAIN: Contender(partial(loops.plain, work)),
        LIGHTNING: Contender(partial(loops.with_lightning, work)),
    }
    records, deadline = {}, time.monotonic() + seconds
    for heat in [contenders] if work.fits_beside_others else [{name: c} for name, c in contenders.items()]:
        records |= race_on(heat, _ROUNDS, _STEPS_A_ROUND, deadline - time.monotonic(), report)
    return records


def tables_of(work: Any, records: dict[str, Record], targets: dict[str, float]) -> str:
    peak = peak_flops(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    ours, rate, flops, rows, reached = records.get("samerun"), f"{work.unit} a second", work.flops_a_step, [], {}
    for name, record in records.items():
        speed, mfu = work.units_a_step / record.median_seconds, flops / record.median_seconds / (peak or math.nan)
        ratio = ours.speed_over(record) if ours and record is not ours else ""
        rows.append([name, f"{speed:,.0f}", ratio, f"{mfu:.1%}" if peak else "", f"{record.peak_bytes / 1e9:.1f}"])
        rows[-1].append(f"{record.loss:.3f}")
        reached |= {rate: speed, "MFU": mfu} if record is ours else {name: float(ratio.partition(" ")[0] or math.nan)}
    speeds = markdown_table(["Loop", rate.capitalize(), "samerun over it", "MFU", "Peak GB", "Loss"], rows)
    values = {name: reached.get(name, math.nan) for name in targets}
    verdicts = [
        [name, t, f"{values[name]:.5g}", "met" if values[name] >= t else "missed"] for name, t in targets.items()
    ]
    return f"{work}.\n\n{speeds}\n{markdown_table(['On one H100', 'Target', 'Measured here', ''], verdicts)}"


class Results:
    """results.jsonl gets a line for each turn of a loop, and report.md the tables and profiles."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lines, self._report = ((folder / name).open("a", buffering=1) for name in ("results.jsonl", "report.md"))

    def add_text(self, text: str) -> None:
        print(text, flush=True)
        print(text, file=self._report)

    def add_turn(self, table: str, loop: str, record: Record) -> None:
        print(json.dumps({"table": table, "loop": loop} | asdict(record)), file=self._lines)
        if record.profile:
            print(f"{table}, {loop}:\n\n{record.profile}", file=self._report)
        else:
            state = "failed" if record.failure else f"{record.seconds[-1]:.4f} s a step" if record.seconds else "warm"
            print(f"{table}, {loop}: {state}", flush=True)


def run(name: str, work: Any, seconds: float, results: Results) -> Iterator[str]:
    """Measures a table, and yields its failures."""
    records = measure(work, seconds, partial(results.add_turn, name))
    yield from (f"{name}, {loop}:\n{record.failure}" for loop, record in records.items() if record.failure)
    finished = {loop: record for loop, record in records.items() if not record.failure}
    try:
        results.add_text(tables_of(work, finished, TARGETS[name]))
    except Exception:
        yield f"{name}, its table:\n{traceback.format_exc()}{finished}"
    losses = {loop: record.loss for loop, record in finished.items()}
    if not all(
        abs(loss - other) <= _LOSS_TOLERANCE * max(1, other) for loss in losses.values() for other in losses.values()
    ):
        yield f"{name}: the loops did not reach the same loss: {losses}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(WORKS)}; all by default")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the script itself on any device")
    parser.add_argument("--minutes", type=float, default=7.5, help="after which loops that are not warm are given up")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-results"), help="the folder to add the results to")
    arguments = parser.parse_args()
    if unknown := [table for table in arguments.tables if table not in WORKS]:
        parser.error(f"there is no table {unknown[0]}, only {', '.join(WORKS)}")
    if not (arguments.small or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU. Give --small to run on the CPU")
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # for Trainer
    results, device = Results(arguments.out), torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    results.add_text(f"torch {torch.__version__} on {device}.\n")
    works, deadline = SMALL_WORKS if arguments.small else WORKS, time.monotonic() + 60 * arguments.minutes
    failures = []
    for name in arguments.tables or works:
        failures += run(name, works[name], deadline - time.monotonic(), results)
    sys.exit("\n\n".join([*failures, f"{len(failures)} failed."]) if failures else 0)


if __name__ == "__main__":
    main()
