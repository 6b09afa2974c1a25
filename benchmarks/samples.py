"""What `samerun samples` takes for an early and a late step: `python -m benchmarks.samples`.

The run has trained for one step. Its data is a mixture of JSON Lines and plain text, packed. The first time is that of
the whole command, and the second leaves out the start of Python and its imports.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from samerun.cli.stored import StoredRun
from samerun.tools.samples import StoredData

STEPS, ROUNDS, RECORDS = (10, 1_000_000), 5, 50_000


def command(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "samerun", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def lookup(run: Path, step: int) -> float:
    started, stored = time.perf_counter(), StoredRun(run)
    assert all(sample.origins for sample in StoredData(stored.history, stored.task).samples(step))
    return time.perf_counter() - started


def start_run(folder: Path) -> Path:
    generator = random.Random(0)
    texts = [" ".join(map(str, generator.choices(range(1000), k=generator.randint(5, 80)))) for _ in range(RECORDS)]
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (folder / "b.txt").write_text("\n".join(texts))
    arguments = {"data": {"a.jsonl": 3, "b.txt": 1}, "context": 256, "val_share": 0, "width": 8, "depth": 1}
    settings = {"task": "language-model", "task_args": arguments, "run_dir": "run", "batch": {"size": 64}}
    (folder / "train.json").write_text(json.dumps(settings | {"duration": f"{max(STEPS)} steps"}))
    command("train", folder / "train.json", "stop_after=1 step")
    return folder / "run"


def main() -> None:
    times: dict[int, list[tuple[float, float]]] = {step: [] for step in STEPS}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMERUN_CACHE"] = f"{folder}/cache"
        lookup(run := start_run(Path(folder)), 1)
        for _ in range(ROUNDS):
            for step, measured in times.items():
                measured.append((command("samples", run, f"--step={step}"), lookup(run, step)))
    print("| Step | Command, s | Lookup, s |\n|---|---|---|")
    for step, measured in times.items():
        whole, own = map(median, zip(*measured, strict=True))
        print(f"| {step:,} | {whole:.2f} | {own:.3f} |")


if __name__ == "__main__":
    main()
