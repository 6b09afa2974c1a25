"""Step time beside a plain PyTorch loop, a hand-tuned one and other trainers: `python -m benchmarks.speed`."""

import argparse
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks import busy, loops, text
from benchmarks.race import Contender, Record, print_table, race
from benchmarks.workload import Workload
from samerun.model import layers

TINY = Workload(width=32, depth=2, vocabulary=256, batch=4, length=16)
SMALL = Workload(width=256, depth=4, vocabulary=256, batch=8, length=128)
WORDY = replace(SMALL, vocabulary=32_000)
DEEP = Workload(width=16, depth=24, vocabulary=256, batch=2, length=8)
"""Its kernels take no time to speak of, so a step is the host's work, as on a fast GPU."""
TURNS = {TINY: (10, 20), SMALL: (2, 2), WORDY: (1, 1)}
"""Turns a round, and steps a turn. The shorter a turn, the less the machine's speed drifts within it."""

PEERS = {
    "Accelerate": ("accelerate", loops.with_accelerate),
    "Lightning": ("lightning", loops.with_lightning),
    "Transformers' Trainer": ("transformers", loops.with_transformers),
}


def one_process(workload: Workload, rounds: int, dropout: float = 0.0) -> None:
    (turns, steps), workload = TURNS[workload], replace(workload, dropout=dropout)
    trains = {
        "plain loop": partial(loops.plain, workload),
        "samerun": partial(loops.with_samerun, workload, {}),
        "hand-tuned": partial(loops.hand_tuned, workload, False),
        "samerun, compiled": partial(loops.with_samerun, workload, {"compile": True}),
        "hand-tuned, compiled": partial(loops.hand_tuned, workload, True),
    }
    if workload.width > TINY.width and not dropout and layers.prefers_onednn(loops.device()):
        trains["samerun, SAMERUN_ONEDNN=0"] = partial(loops.without_onednn, workload)
    if not dropout:
        trains |= {name: partial(train, workload) for name, (package, train) in PEERS.items() if find_spec(package)}
    records = race({name: Contender(train) for name, train in trains.items()}, rounds * turns, steps)
    _require_same_loss(records, 0.05 if dropout else 0.01)
    rivals = {"samerun": "hand-tuned", "samerun, compiled": "hand-tuned, compiled"}
    rivals["samerun, SAMERUN_ONEDNN=0"] = "hand-tuned"
    peak_flops = matrix_multiply_peak()
    print(f"GPT {workload}; the plain loop takes {records['plain loop'].median_seconds * 1e3:.1f} ms a step.\n")
    print_table(
        ["Loop", "Speed over plain", "Over its rival", "Peak MB", f"Share of {peak_flops / 1e9:.0f} GFLOP/s", "Loss"],
        [
            [
                name,
                record.speed_over(records["plain loop"]),
                f"{record.speed_over(records[rivals[name]])} of {rivals[name]}" if name in rivals else "",
                round(record.peak_bytes / 1e6),
                f"{workload.flops_a_step / record.median_seconds / peak_flops:.0%}",
                f"{record.loss:.4f}",
            ]
            for name, record in records.items()
        ],
    )


def beside_the_default(
    workload: Workload, label: str, settings: dict[str, object], rounds: int, steps_a_round: int = 1
) -> None:
    """Several pairs of processes, as two of the same loop can differ by more than a setting costs."""
    pairs, sides = range(4), {"with": settings, "without": {}}
    trains = {f"{side} {pair}": partial(loops.with_samerun, workload, sides[side]) for pair in pairs for side in sides}
    records = race({name: Contender(train) for name, train in trains.items()}, 3 * rounds, steps_a_round)
    ours, rivals = (Record([s for pair in pairs for s in records[f"{side} {pair}"].seconds]) for side in sides)
    print(f"GPT {workload}.\n")
    print_table(["samerun", "Speed over the default"], [[label, ours.speed_over(rivals)]])


def parallel(rounds: int) -> None:
    workload = replace(SMALL, micro=1)
    two = {
        "DDP loop": partial(loops.plain_parallel, workload, "ddp"),
        "ddp=2": partial(loops.with_samerun, workload, {"layout": "ddp=2"}),
        "ddp=2, exact": partial(loops.with_samerun, workload, {"layout": "ddp=2", "exact": True}),
        "fully_shard loop": partial(loops.plain_parallel, workload, "fsdp"),
        "fsdp=2": partial(loops.with_samerun, workload, {"layout": "fsdp=2"}),
        "fsdp=2, exact": partial(loops.with_samerun, workload, {"layout": "fsdp=2", "exact": True}),
    }
    one = {
        "single": partial(loops.with_samerun, workload, {}),
        "single, exact": partial(loops.with_samerun, workload, {"exact": True}),
    }
    if torch.cuda.device_count() == 1:
        two = {}
    contenders = {name: Contender(train, 1 + (name in two)) for name, train in (two | one).items()}
    records = race(contenders, rounds, 2)
    _require_same_loss(records, 0.01)
    rivals = {
        "ddp=2": "DDP loop",
        "fsdp=2": "fully_shard loop",
    }
    rivals |= {f"{layout}, exact": layout for layout in ("ddp=2", "fsdp=2", "single")}
    print(f"GPT {workload}, in {workload.batch} micro-batches.\n")
    print_table(
        ["samerun", "Beside", "Speed", "ms a step"],
        [
            [name, rival, records[name].speed_over(records[rival]), f"{records[name].median_seconds * 1e3:.0f}"]
            for name, rival in rivals.items()
            if name in records
        ],
    )


def _require_same_loss(records: dict[str, Record], tolerance: float) -> None:
    losses = {name: record.loss for name, record in records.items()}
    if max(losses.values()) > min(losses.values()) * (1 + tolerance):
        raise SystemExit(f"The loops did not reach the same loss: {losses}")


def matrix_multiply_peak() -> float:
    """The best of several large fp32 products, by `torch.mm` or as a 1 x 1 convolution, in FLOP/s."""
    side, best = 8192 if torch.cuda.is_available() else 1536, 0.0
    matrix = torch.randn(side, side, device=loops.device())
    products = [partial(torch.mm, matrix, matrix)]
    if layers.prefers_onednn(loops.device()):
        products.append(partial(torch.conv2d, matrix[None, None].permute(0, 3, 1, 2), matrix[:, :, None, None]))
    for product in products * 8:
        started = time.perf_counter()
        product()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best = max(best, 2 * side**3 / (time.perf_counter() - started))
    return best


_BY_SAMPLE = "randomness: sample", {"randomness": "sample"}
TABLES = {
    "tiny": partial(one_process, TINY),
    "small": partial(one_process, SMALL),
    "wordy": partial(one_process, WORDY),
    "small-dropout": partial(one_process, SMALL, dropout=0.1),
    "wordy-dropout": partial(one_process, WORDY, dropout=0.1),
    "ema": partial(beside_the_default, SMALL, "With EMA", {"ema": {}}),
    "sample": partial(beside_the_default, replace(SMALL, dropout=0.1), *_BY_SAMPLE),
    "sample-plain": partial(beside_the_default, SMALL, *_BY_SAMPLE),
    "sample-deep": partial(beside_the_default, replace(DEEP, dropout=0.1), *_BY_SAMPLE, steps_a_round=10),
    "sample-deep-accumulated": partial(
        beside_the_default, replace(DEEP, dropout=0.1, batch=8, micro=2), *_BY_SAMPLE, steps_a_round=3
    ),
    "sample-deep-plain": partial(beside_the_default, DEEP, *_BY_SAMPLE, steps_a_round=10),
    "busy": partial(busy.beside_a_busy_process, SMALL, 15),
    "busy-tiny": partial(busy.beside_a_busy_process, TINY, 600),
    "parallel": parallel,
    "packing": text.packing,
    "logits": text.logits,
    "corpus": text.corpus,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--rounds", type=int, default=20, help="at least 2; 20 by default")
    arguments = parser.parse_args()
    if unknown := [table for table in arguments.tables if table not in TABLES]:
        parser.error(f"there is no table {unknown[0]}, only {', '.join(TABLES)}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    print(f"torch {torch.__version__} on {loops.device()}, {torch.get_num_threads()} threads.\n")
    for table in arguments.tables or TABLES:
        TABLES[table](rounds=arguments.rounds)
