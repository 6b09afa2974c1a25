"""A run for the real command, in which one rank does what $MISHAP says: "<rank> <what>"."""

import atexit
import json
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import samerun
from tests.commands import Command, wait_until
from tests.runs import assert_lines, assert_weights, logged, make_trainer
from tests.toys import tied_task

STEP = 3
"""The step in which it happens."""
SETTINGS = {
    "duration": "6 steps",
    "batch": {"size": 12, "micro": 2},
    "optimizer": {"lr": 0.01},
    "precision": "fp64",
    "ema": {"decay": 0.9},
    "checkpoint": {"every": "2 steps"},
}


def task():
    return tied_task(randomness=True, depth=1)


class Mishap(samerun.Hook):
    """It leaves the rank's process id in the file `mishap` beside the run folder, and happens only once."""

    def __init__(self):
        self._micro_batches = 0

    def on_start(self, event):
        # Under an elastic torchrun, a first host must not finish the run before the second has joined.
        mark = event.trainer.config.run_dir.with_name("mishap")
        if "AWAIT_MISHAP" in os.environ and os.environ["WORLD_SIZE"] == "1" and not mark.exists():
            self.awaits_signal(event.trainer)

    def before_forward(self, event):
        self._micro_batches += event.step == STEP
        rank, _, what = os.environ.get("MISHAP", "").partition(" ")
        mark = event.trainer.config.run_dir.with_name("mishap")
        if self._micro_batches == 2 and rank == str(event.trainer.rank) and not mark.exists():
            wait_until((event.trainer.config.run_dir / "checkpoints" / f"step-{STEP - 1:08}").exists)
            mark.with_suffix(".partial").write_text(str(os.getpid()))
            mark.with_suffix(".partial").rename(mark)
            getattr(self, what)(event.trainer)

    def awaits_signal(self, trainer):
        wait_until(lambda: trainer._loop.stop.signal)

    def hangs(self, trainer):
        while True:
            time.sleep(0.05)

    def freezes(self, trainer):
        os.kill(os.getpid(), signal.SIGSTOP)

    def raises(self, trainer):
        raise RuntimeError("Connection reset while fetching a sample")

    def raises_and_cannot_exit(self, trainer):
        threading.Thread(target=threading.Event().wait).start()
        self.raises(trainer)

    def dies(self, trainer):
        os.kill(os.getpid(), signal.SIGKILL)

    def exits(self, trainer):
        sys.exit(7)

    def meets_bad_input(self, trainer):
        raise samerun.InputError("This sample is no good.")


@dataclass
class Stage:
    folder: Path

    def __post_init__(self):
        self.config, self.run_dir = self.folder / "train.json", self.folder / "run"
        code = {"task": f"{__name__}:task", "hooks": [f"{__name__}:Mishap"], "run_dir": str(self.run_dir)}
        self.config.write_text(json.dumps(code | SETTINGS))

    def train(self, layout, *overrides, mishap="", environ=None, prepare=None):
        environ = {"MISHAP": mishap, **(environ or {})}
        return Command("train", self.config, *overrides, "--layout", layout, environ=environ, prepare=prepare)

    def wait_for_mishap(self, command):
        """The id of the process in which it is happening."""
        command.wait_until((self.folder / "mishap").exists)
        return int((self.folder / "mishap").read_text())

    def newest_step(self):
        return max(int(path.name.removeprefix("step-")) for path in self.run_dir.glob("checkpoints/step-*"))

    def assert_same_as(self, other, tolerance=0.0):
        actual, expected = (
            make_trainer(
                task(), **SETTINGS | {"checkpoint": {}}, resume={"path": stage.run_dir, "accept_changes": True}
            )
            for stage in (self, other)
        )
        assert actual.step == expected.step == expected.total_steps
        for ema in (False, True):
            assert_weights(actual.weights(ema), expected.weights(ema), tolerance)
        assert_lines(logged(self.run_dir), logged(other.run_dir), tolerance)


@cache
def unbroken(layout):
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    stage = Stage(Path(folder.name))
    with stage.train(layout) as command:
        assert command.finish() == 0
    return stage


if __name__ == "__main__":
    samerun.Trainer(task(), samerun.Config(**SETTINGS, run_dir=sys.argv[1]), [Mishap()]).fit()
