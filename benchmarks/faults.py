"""The task that the kill benchmark trains, and the places in it at which one rank meets the fault that $FAULT gives.

A rank leaves two files in its working directory: `updates-<rank>`, with each step whose update it has made, and
`fault`, with its process id and the time, once it has reached the fault's place.
"""

import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import samerun
from samerun.checkpoint.saver import Snapshot
from samerun.checkpoint.store import Store
from samerun.optim.updater import Updater

STEPS, STEPS_A_SAVE = 60, 5
SETTINGS = {
    "task": f"{__name__}:task",
    "hooks": [f"{__name__}:Witness"],
    "optimizer": {"freeze": ["0.weight"]},
    "duration": f"{STEPS} steps",
    "batch": {"size": 24, "micro": 4},
    "schedule": {"name": "cosine", "warmup": "4 steps"},
    "ema": {"decay": 0.9},
    "eval": {"every": "4 steps"},
    "log": {"every": "2 steps"},
    "checkpoint": {"every": f"{STEPS_A_SAVE} steps", "keep": 2},
}
PLACES = {
    "any time": 6,
    "loader": 60,
    "forward pass": 16,
    "loss": 16,
    "backward pass": 16,
    "gradient sum": 12,
    "update": 9,
    "hook": 9,
    "evaluation": 3,
    "save": 6,
}
"""Each with about as many times as a rank passes it in ten steps. The fault comes at one of those."""
SIGNALS = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP, "SIGHUP": signal.SIGHUP, "closed pipe": signal.SIGINT}
_WIDTH = 64


@dataclass(frozen=True)
class Fault:
    what: str = ""
    """A key of `SIGNALS`, or "error"."""
    place: str = ""
    """A key of `PLACES`, or "start-up". There and at "any time", the signal comes from outside, after a delay."""
    target: str = "rank"
    """Or "job", or "launcher"."""
    rank: int = 0
    visit: int = 1
    delay: float = 0.0
    """As a fraction of the longest that the place allows."""
    workers: int = 0
    """Of each rank's loader."""


_visits = Counter[str]()
_has_started = _is_summing = False


@cache
def _fault() -> Fault:
    return Fault(**json.loads(os.environ.get("FAULT", "{}")))


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _is_due(place: str) -> bool:
    _visits[place] += _has_started  # before that, samerun only tries the data out
    return (place, _rank(), _visits[place]) == (_fault().place, _fault().rank, _fault().visit)


def _strike() -> None:
    fault = _fault()
    Path("fault.partial").write_text(json.dumps([os.getpid(), time.time()]))
    Path("fault.partial").rename("fault")
    if fault.what == "error":
        raise ZeroDivisionError(f"The fault in the {fault.place}")
    if fault.place != "any time":
        os.kill(os.getpid(), SIGNALS[fault.what])


def pass_through(place: str) -> None:
    if _is_due(place):
        _strike()


class NoisyPoints(torch.utils.data.Dataset):
    def __init__(self, size: int, place: str) -> None:
        self.points, self.place = torch.randn(size, 8), place

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # In a launch's first step, samerun also loads samples to check the loss, and leaves their errors to the step.
        if _visits["hook"] or torch.utils.data.get_worker_info():
            pass_through(self.place)
        return self.points[index] + 0.1 * torch.randn(8), self.points[index, :4].argmax()


class Block(nn.Sequential):
    def __init__(self, has_faults: bool) -> None:
        super().__init__(nn.Linear(_WIDTH, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.GELU(), nn.Dropout(0.2))
        self.has_faults = has_faults

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = super().forward(inputs)
        if self.has_faults and samerun.current().step:  # step 0 is the dry run of the evaluation
            pass_through("forward pass" if self.training else "evaluation")
            if outputs.requires_grad:
                outputs.register_hook(lambda _gradient: pass_through("backward pass"))
        return outputs


class Witness(samerun.Hook):
    """Its state would be changed by a step too many or too few."""

    def __init__(self) -> None:
        self.total = torch.zeros((), dtype=torch.float64)

    def on_start(self, event: samerun.Event) -> None:
        global _has_started
        _has_started = True

    def after_step(self, event: samerun.Event) -> None:
        pass_through("any time")
        pass_through("hook")
        self.total += event.metrics["loss"]

    def state_dict(self) -> dict[str, Tensor]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.total = state["total"]


def criterion(output: Tensor, target: Tensor) -> Tensor:
    global _is_summing
    if output.requires_grad:
        _is_summing = True
        pass_through("loss")
    return nn.functional.cross_entropy(output, target)


def _noting_updates(apply: Callable[..., Any]) -> Callable[..., Any]:
    def noting(updater: Updater, step: int, *others: Any, **options: Any) -> Any:
        global _is_summing
        _is_summing = False
        outcome = apply(updater, step, *others, **options)
        with Path(f"updates-{_rank()}").open("a") as file:
            file.write(f"{step}\n")
        pass_through("update")
        return outcome

    return noting


def _breaking_sums(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The rank goes once the sum is under way, so that it may complete on some of the others."""

    def breaking(*arguments: Any, **options: Any) -> Any:
        tensor = next(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
        if _is_summing and tensor.is_floating_point() and tensor.numel() >= _WIDTH and _is_due("gradient sum"):
            collective(*arguments, **options | {"async_op": True})
            time.sleep(0.002 * _fault().delay)
            _strike()
        return collective(*arguments, **options)

    return breaking


def _breaking_saves(part: Callable[..., Any]) -> Callable[..., Any]:
    def breaking(*arguments: Any, **options: Any) -> Any:
        pass_through("save")
        result = part(*arguments, **options)
        pass_through("save")
        return result

    return breaking


def _reach_into_samerun() -> None:
    """For the places at which no code of a user's runs."""
    scatter = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
    for owner, name, wrap in [
        (Updater, "apply", _noting_updates),
        (dist, "all_reduce", _breaking_sums),
        (dist, scatter, _breaking_sums),
        (Snapshot, "write", _breaking_saves),
        (Store, "commit", _breaking_saves),
    ]:
        setattr(owner, name, wraps(original := getattr(owner, name))(wrap(original)))


def task() -> samerun.Task:
    _reach_into_samerun()
    return samerun.Task(
        model=lambda: nn.Sequential(nn.Linear(8, _WIDTH), Block(True), Block(False), nn.Linear(_WIDTH, 4)),
        blocks=lambda model: model[1:3],
        train_data=NoisyPoints(50, "loader"),
        val_data=NoisyPoints(15, "validation data"),
        criterion=criterion,
    )
