"""Breaks `samerun train` at random, and checks that no finished step is lost and every run ends like the unbroken one.

    python -m benchmarks.kill [--faults 200] [--others 60] [--seed 0] [--stores disk moto SeaweedFS]

The task has dropout, BatchNorm, random augmentation, frozen weights, an EMA and a hook with state, and in a quarter of
the launches a loader worker. Each run is broken and started again until it finishes. A step is finished once every
rank has made its update.

The `--faults` are losses of one rank, any one, on ddp=3 and ddp=2,fsdp=2, and on each store:

- SIGKILL at any time, or placed in a forward or backward pass, in a gradient sum, just after the update, in a hook, in
  an evaluation or in a save.
- SIGSTOP at any time, which the other ranks notice only by parallel.timeout.
- An error in the loader, the loss, a backward pass, a hook or an evaluation.

The `--others` come on single, ddp=2 and fsdp=2, on the first two stores:

- SIGKILL to the whole job, its launcher, or a rank of fsdp=2. Only these may cost the steps since the last checkpoint.
- SIGHUP to the job, Ctrl-C to a job whose output goes into a pipe that has closed, and the errors above.

The seed fixes the faults and their delays; just where a signal from outside lands also depends on the machine.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from multiprocessing.context import ForkServerContext
from pathlib import Path
from statistics import median

from benchmarks import s3
from benchmarks.faults import PLACES, SETTINGS, SIGNALS, STEPS, STEPS_A_SAVE, Fault
from benchmarks.jobs import STORES, Job, fork_server
from samerun.config.layout import ParallelDims
from samerun.errors import listing
from samerun.storage import storage_of

ERRORS = [Fault("error", place) for place in ("loader", "loss", "backward pass", "hook", "evaluation")]
_KILLS = {"any time": 7, "forward pass": 2, "backward pass": 2, "gradient sum": 4, "update": 4, "hook": 1}
_KILLS |= {"evaluation": 2, "save": 4}
LOSSES = [
    *(Fault("SIGKILL", place) for place in Counter(_KILLS).elements()),
    *[Fault("SIGSTOP", "any time")] * 2,
    *ERRORS,
]
OTHERS = [
    *(Fault(what, place, "job") for what in ("SIGKILL", "SIGHUP", "closed pipe") for place in ("start-up", "any time")),
    Fault("SIGKILL", "any time", "launcher"),
    *(Fault("SIGKILL", place) for place in ("any time", "update", "save")),
    *ERRORS,
]
FAILURES = "finished steps lost", "runs that differ", "wrong messages", "folders left", "processes left"
_TIMEOUT_SECONDS = 5
"""The parallel.timeout of a launch in which a rank freezes."""


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """From each fault to the job's exit, by its kind."""

    def fail(self, failure: str, number: int, details: str) -> None:
        self.counts[failure] += number
        if number:
            print(f"{failure}: {details}", flush=True)


class Trial:
    """Runs on one layout and store, which are held to an unbroken one."""

    def __init__(self, context: ForkServerContext, folder: Path, layout: str, store: str, tally: Tally) -> None:
        self._name, self._dims, self._tally = f"{layout} on {store}", ParallelDims.parse(layout), tally
        home, settings = Path(tempfile.mkdtemp(dir=folder)), SETTINGS | {"layout": layout}
        self._jobs = (Job(context, home / f"{home.name}-{n}", settings, store != "disk") for n in count())
        unbroken = next(self._jobs)
        unbroken.start()
        started = time.monotonic()
        unbroken.wait_until((unbroken.folder / "updates-0").exists)
        start_up = time.monotonic() - started
        unbroken.finish()
        between_saves = (time.monotonic() - started - start_up) * STEPS_A_SAVE / STEPS
        self._longest_delays, self._expected = {"start-up": start_up, "any time": between_saves}, unbroken.result()

    def suffer(self, kinds: Sequence[Fault], chance: random.Random) -> None:
        """If a run finishes before its fault has come, the next run gets that fault."""
        faults, ranks = [], self._dims.processes
        for kind in kinds:
            rank, visit = chance.randrange(ranks), chance.randint(1, PLACES.get(kind.place, 1))
            workers = int(chance.random() < 0.25)  # they slow a tiny step down severalfold
            faults.append(replace(kind, rank=rank, visit=visit, delay=chance.random(), workers=workers))
        while faults:
            job, history = next(self._jobs), []
            while faults and self._breaks(job, faults[0]):
                history.append(faults.pop(0))
            if not history:
                raise RuntimeError(f"{faults[0]} does not come in a whole run of {self._name}:\n{job.output}")
            if not faults:
                job.start()
                job.finish()
            self._check_end(job, history)

    def _breaks(self, job: Job, fault: Fault) -> bool:
        """Launch the job with the fault, and judge what it leaves. False if it has finished all the same."""
        mark = job.folder / "fault"
        for path in [mark, *job.folder.glob("updates-*")]:
            path.unlink(missing_ok=True)
        overrides = [f"data.workers={fault.workers}"]
        if fault.what == "SIGSTOP":
            overrides.append(f"parallel.timeout={_TIMEOUT_SECONDS} seconds")
        variables = {"FAULT": json.dumps(asdict(fault))}
        job.start(*overrides, variables=variables, into_closed_pipe=fault.what == "closed pipe")
        came_at = self._send(job, fault) if fault.place in self._longest_delays else None
        code, ended_at = job.wait(), time.time()
        if code == 0:
            return False
        if came_at is None and not mark.exists():
            raise RuntimeError(f"Before {fault}, {self._name} failed with {code}:\n{job.output}")
        self._tally.counts.update(["faults", self._name, f"{fault.what}, {fault.target}, {fault.place}"])
        self._tally.counts["faults on rank 0"] += (fault.target, fault.rank) == ("rank", 0)
        self._tally.seconds[fault.what].append(ended_at - (came_at or json.loads(mark.read_text())[1]))
        self._check_fault(job, fault, code)
        return True

    def _send(self, job: Job, fault: Fault) -> float | None:
        """Send the signal from outside. Gives the time at which it went."""
        mark, number = job.folder / "fault", SIGNALS[fault.what]
        job.wait_until(lambda: fault.place == "start-up" or mark.exists())
        due = time.time() + 0.02 * (fault.place == "start-up") + fault.delay * self._longest_delays[fault.place]
        if not job.wait_until(lambda: time.time() >= due):
            return None
        with suppress(ProcessLookupError):
            if fault.target == "job":
                job.signal_all(number)
            else:
                os.kill(job.pid if fault.target == "launcher" else json.loads(mark.read_text())[0], number)
        return time.time()

    def _check_fault(self, job: Job, fault: Fault, code: int | None) -> None:
        notes = [job.folder / f"updates-{rank}" for rank in range(self._dims.processes)]
        updated = [max(map(int, path.read_text().split()), default=0) if path.exists() else 0 for path in notes]
        saved, tally = job.saved_step(), self._tally
        details = f"{fault} on {self._name} left step {saved}, after updates {updated}, and {code}:\n{job.output}"
        has_survivors = fault.target == "rank" and self._dims.processes > 1
        if fault.what != "SIGKILL" or (has_survivors and self._dims.ddp > 1):
            tally.fail("finished steps lost", max(0, min(updated) - saved), details)
            tally.counts["steps redone that only some ranks had finished"] += max(updated) > max(saved, min(updated))
        if fault.what == "error":
            is_right = f"ZeroDivisionError: The fault in the {fault.place}" in job.output
        elif has_survivors:
            is_right = any(f"Rank {fault.rank} {how}" in job.output for how in ("was killed", "did not answer"))
        else:
            is_right = code in (-SIGNALS[fault.what], 128 + SIGNALS[fault.what])
        if has_survivors and fault.what != "error" and 0 < saved < STEPS:
            is_right = is_right and f"step-{saved:08}" in job.output
        tally.fail("wrong messages", not is_right, details)

    def _check_end(self, job: Job, history: Sequence[Fault]) -> None:
        found, expected, tally = job.result(), self._expected, self._tally
        differing = [name for name in expected | found if found.get(name) != expected.get(name)]
        tally.counts["runs"] += 1
        tally.fail("runs that differ", bool(differing), f"{self._name}, in {listing(differing, 4)}, after {history}")
        # A checkpoint that was committed with a part missing would have been set aside as damaged.
        storage = storage_of(job.run_dir)
        names = [*storage.existing(job.run_dir), *storage.existing(job.run_dir / "checkpoints")]
        has_tidied = "already finished" not in job.output  # such a launch changes nothing
        left = [name for name in names if name.startswith(("damaged-", *[".rescue-", ".partial-"] * has_tidied))]
        tally.fail("folders left", len(left), f"{self._name} has {left}, after {history}")
        tally.fail("processes left", job.processes_left(), f"{self._name}, after {history}")


def measure(
    context: ForkServerContext,
    folder: Path,
    kinds: Sequence[Fault],
    layouts: Sequence[str],
    stores: Sequence[str],
    faults: int,
    seed: int,
) -> Tally:
    """The layouts and stores share the faults, and each goes through all `kinds` before it repeats one."""
    chance, tally, trials = random.Random(seed), Tally(), len(layouts) * len(stores)
    shares = (len(range(number, faults, trials)) for number in range(trials))
    for store in stores:
        with STORES[store]():
            for layout in layouts:
                share = next(shares)
                dealt = [kind for _ in range(0, share, len(kinds)) for kind in chance.sample(kinds, len(kinds))]
                if share:
                    Trial(context, folder, layout, store, tally).suffer(dealt[:share], chance)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--others", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=list(STORES))
    options = parser.parse_args()
    if "SeaweedFS" in options.stores:
        s3.require_weed()
    context, has_failed = fork_server(), False
    for title, kinds, layouts, stores, faults in [
        ("Losses of one rank", LOSSES, ["ddp=3", "ddp=2,fsdp=2"], options.stores, options.faults),
        ("Other faults", OTHERS, ["single", "ddp=2", "fsdp=2"], options.stores[:2], options.others),
    ]:
        if not faults:
            continue
        print(f"\n{title}", flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            tally = measure(context, Path(folder), kinds, layouts, stores, faults, options.seed)
        for name in (*sorted(tally.counts.keys() - FAILURES), *FAILURES):
            print(f"{name:50}{tally.counts[name]:5}")
        for what, seconds in sorted(tally.seconds.items()):
            print(f"{what} to the job's exit: median {median(seconds):.1f} s, longest {max(seconds):.1f} s")
        print(f"{time.monotonic() - started:.0f} s in all", flush=True)
        has_failed |= any(tally.counts[name] for name in FAILURES)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
