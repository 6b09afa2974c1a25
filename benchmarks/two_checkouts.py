"""What a change costs ordinary training: `python -m benchmarks.two_checkouts OTHER_CHECKOUT`.

It times this checkout's samerun beside another's, such as one from `git worktree add ../before main`.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import loops
from benchmarks.race import Contender, Pacer, print_table, race
from benchmarks.speed import DEEP, SMALL, TINY, WORDY
from benchmarks.workload import Workload
from samerun.config.layout import ParallelDims

WORKLOADS = {"tiny": (TINY, 50), "deep": (DEEP, 10), "small": (SMALL, 10), "wordy": (WORDY, 10)}
"""With the steps of a turn, which are a multiple of `log.every`, so that all turns have as many flushes."""
_HERE = Path(__file__).resolve().parents[1]


def with_checkout(checkout: Path, workload: Workload, settings: dict[str, Any], tick: Pacer) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "samerun"]:
        del sys.modules[name]  # the fork server has loaded this checkout's
    sys.path.insert(0, str(checkout / "src"))
    loops.samerun = __import__("samerun")
    assert Path(loops.samerun.__file__).is_relative_to(checkout)
    loops.with_samerun(workload, settings, tick)


def compare(other: Path, workload: Workload, steps: int, rounds: int, processes: int, layout: str) -> None:
    """Several processes a side, as two of the same loop can differ by more than what is measured."""
    sides: dict[str, tuple[Path, dict[str, Any]]] = {
        "The other checkout": (other, {}),
        "The other checkout again": (other, {}),
        "This one": (_HERE, {}),
    }
    if layout == "single":
        sides["This one, with skip.spikes"] = _HERE, {"skip": {"spikes": 1000}}
    ranks = ParallelDims.parse(layout).processes
    contenders = {
        f"{side} {number}": Contender(partial(with_checkout, checkout, workload, settings | {"layout": layout}), ranks)
        for number in range(processes)
        for side, (checkout, settings) in sides.items()
    }
    records = race(contenders, rounds, steps)
    if len(losses := {record.loss for record in records.values()}) > 1:
        print(f"The last losses differ: {sorted(losses)}.")
    seconds = {side: [s for n in range(processes) for s in records[f"{side} {n}"].seconds] for side in sides}
    rows = []
    for side, own in seconds.items():
        ratios = [theirs / ours for ours, theirs in zip(own, seconds["The other checkout"], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        peak = max(records[f"{side} {number}"].peak_bytes for number in range(processes))
        speed = f"{median:.3f} ({low:.3f}-{high:.3f})"
        rows.append([side, speed, f"{statistics.median(own) * 1e3:.3f}", round(peak / 1e6)])
    print(f"GPT {workload}.\n")
    print_table(["samerun", "Speed over the other's", "ms a step", "Peak MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of samerun to compare with")
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; tiny and small by default")
    parser.add_argument("--rounds", type=int, default=20, help="at least 2; 20 by default")
    parser.add_argument("--processes", type=int, default=4, help="for each row; 4 by default")
    parser.add_argument("--layout", default="single")
    arguments = parser.parse_args()
    if not (arguments.other / "src/samerun").is_dir():
        parser.error(f"{arguments.other} has no src/samerun")
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}, only {', '.join(WORKLOADS)}")
    if arguments.rounds < 2 or arguments.processes < 1:
        parser.error("--rounds must be at least 2, and --processes at least 1")
    for name in arguments.workloads or ("tiny", "small"):
        compare(arguments.other.resolve(), *WORKLOADS[name], arguments.rounds, arguments.processes, arguments.layout)
