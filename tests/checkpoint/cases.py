"""A very short run that has every kind of state, and ways to look at its folder."""

import json
from pathlib import Path

import torch

import samerun
from samerun.checkpoint.store import find_checkpoint
from samerun.distributed.cpu_group import CpuGroup
from samerun.paths import as_path
from tests import toys
from tests.runs import assert_lines, assert_weights, logged, make_trainer

SETTINGS = {
    "duration": "4 steps",
    "batch": {"size": 6, "micro": 2},
    "precision": "fp32",
    "ema": {"decay": 0.8},
    "checkpoint": {"every": "2 steps"},
}


class LossSum(samerun.Hook):
    def __init__(self):
        self.total = torch.zeros((), dtype=torch.float64)

    def after_step(self, event):
        self.total += event.metrics["loss"]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def trainer_in(run_dir, task=None, hooks=(), **settings):
    task = task or toys.batchnorm_task(dropout=0.2)
    return make_trainer(task, [LossSum(), *hooks], run_dir=run_dir, **SETTINGS | settings)


def fit(run_dir, task=None, hooks=(), **settings):
    """On this rank. Gives the step that it started from."""
    trainer = trainer_in(run_dir, task, hooks, **settings)
    start = trainer.step
    trainer.fit()
    return start


def checkpoint(run_dir, step):
    return Path(run_dir) / "checkpoints" / f"step-{step:08}"


def entries(run_dir):
    return sorted(path.name for path in (Path(run_dir) / "checkpoints").iterdir())


def steps_in(run_dir):
    return [int(name.removeprefix("step-")) for name in entries(run_dir)]


def manifest(run_dir, step):
    return json.loads((checkpoint(run_dir, step) / "manifest.json").read_text())


def contents(folder, pattern="**/*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).glob(pattern) if path.is_file()}


def saved_bits(run_dir, step=4):
    """Weights, EMA, optimizer state and hook state, byte for byte. A second save may tag the names."""
    on_disk, listed = contents(checkpoint(run_dir, step), "*.safetensors"), manifest(run_dir, step)["files"]
    files = {name.partition(".")[0]: on_disk[name] for name in listed}
    assert {name.partition("-")[0] for name in files} == {"weights", "ema", "optimizer", "state"}
    return files


def wait_for_shared_folder(seconds):
    """For the rest of this process."""
    samerun.checkpoint.folder._SECONDS_OF_CACHED_ABSENCE = seconds


def state_of(run_dir):
    """All tensors of the newest checkpoint, whatever its files are called."""
    newest = find_checkpoint(as_path(run_dir), "run_dir", CpuGroup())
    return {name: newest.read(name) for name in newest.manifest["tensors"]}


def assert_same_folder(run_dir, other, tolerance=0.0):
    assert_weights(state_of(run_dir), state_of(other), tolerance)
    assert_lines(logged(run_dir), logged(other), tolerance)
