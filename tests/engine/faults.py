"""A run in which one rank raises, dies or freezes, at a chosen place and step."""

import atexit
import os
import signal
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import samerun
from samerun.checkpoint.store import Store
from samerun.config.layout import ParallelDims
from tests import toys
from tests.checkpoint.cases import LossSum
from tests.commands import wait_until
from tests.parallel import pipeline_toys
from tests.ranks import Job
from tests.runs import make_trainer, on_layout

SETTINGS = {
    "duration": "6 steps",
    "ema": {"decay": 0.8},
    "batch": {"size": 12, "micro": 3},
    "eval": {"every": "2 steps", "micro": 6},
    "log": {"every": "4 steps"},
    "schedule": {"plateau": {"mode": "max", "patience": 0, "factor": 0.5}},
    "checkpoint": {"every": "2 steps", "keep": 1},
}


def die(_place=None):
    os.kill(os.getpid(), signal.SIGKILL)


def fail(place):
    raise ZeroDivisionError(place)


class Fault(samerun.Hook):
    """Happens once, on one rank. Its state counts the calls that went through."""

    def __init__(self, place=None, step=None, rank=0, action=fail):
        self._due, self._rank, self._action, self._done = (place, step), rank, action, 0
        self.calls = torch.zeros(3)

    def meet(self, place, step):
        if (place, step) == self._due and int(os.environ.get("RANK", 0)) == self._rank:
            self._due = None
            if self._config.checkpoint.every == "2 steps":  # a save in progress could be given up
                wait_until(Store(self._config.run_dir).steps)
            self._action(place)

    def task(self):
        task, fault = pipeline_toys.tied_task(depth=2, val_data=toys.Sequences(70)), self

        class Data(torch.utils.data.Dataset):
            def __init__(self, data, place, ahead):
                self.data, self.place, self.ahead = data, place, ahead

            def __len__(self):
                return len(self.data)

            def __getitem__(self, index):
                if self.ahead or index > 40:
                    fault.meet(self.place, fault._done + self.ahead)
                return self.data[index]

        def criterion(output, target):
            self.meet("loss" if torch.is_grad_enabled() else "val loss", samerun.current().step)
            if output.requires_grad:
                output.register_hook(lambda _: self.meet("backward", self._done + 1))
            return task.criterion(output, target)

        def clip(parameters):
            self.meet("clip", samerun.current().step)

        data = {"train_data": Data(task.train_data, "loader", 1), "val_data": Data(task.val_data, "val_data", 0)}
        return replace(task, criterion=criterion, clip=clip, **data)

    def on_start(self, event):
        self._config = event.trainer.config

    def before_forward(self, event):
        self.calls[0] += 1
        self.meet("before_forward", event.step)

    def after_backward(self, event):
        self.meet("after_backward", event.step)

    def after_step(self, event):
        self._done = event.step
        self.meet("after_step", event.step)
        self.calls[1] += 1

    def after_eval(self, event):
        self.meet("after_eval", event.step)
        self.calls[2] += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def start(run_dir, layout, fault, *hooks, **more):
    return make_trainer(fault.task(), [fault, LossSum(), *hooks], layout=layout, run_dir=run_dir, **SETTINGS | more)


def on_new_ranks(layout, function):
    """Each rank's result or error, or None if it was killed. Ranks that have left each other cannot be used again."""
    return Job(ParallelDims.parse(layout).processes, function).outcomes(seconds=200)


@cache
def unbroken(layout, **more):
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    path = Path(folder.name)
    on_layout(layout, lambda: start(path, layout, Fault(), **more).fit())
    return path
