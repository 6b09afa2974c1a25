"""Trains a task on a layout, and compares the results."""

import itertools
import json
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import samerun
from samerun.config.layout import ParallelDims
from samerun.device import scalars
from samerun.paths import as_path
from tests.ranks import on_kept_ranks

DEFAULTS = {
    "duration": "20 steps",
    "batch": {"size": 12, "micro": 2},
    "optimizer": {"lr": 0.01, "weight_decay": 0.1},
    "precision": "fp64",
}


@dataclass
class Result:
    step: int
    weights: dict
    ema: dict | None
    lines: list
    """What this call logged, without the timing."""


class Recorder(samerun.Hook):
    def __init__(self):
        self.lines = []

    def after_step(self, event):
        self.lines += map(without_timing, event.lines)

    after_eval = on_end = after_step


def make_trainer(task, hooks=(), **settings):
    return samerun.Trainer(task, samerun.Config(**DEFAULTS | settings), [*hooks, samerun.Progress(quiet=True)])


@contextmanager
def tensor_scalars():
    """Keep a step's totals, norm and flags in tensors, as a run on a GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scalars, "are_plain", lambda device: False)
        yield


@contextmanager
def compiling_with(backend):
    """What samerun compiles meanwhile goes to this backend in place of Inductor."""
    compile_with = torch.compile

    def compile(function, options=None, **others):
        return compile_with(function, **{"backend": backend} | others)

    with mock.patch.object(torch, "compile", compile):
        yield


@contextmanager
def counting_graphs():
    """Yields a list that tells for each graph whether its shapes are dynamic. The graphs run as they are."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    with compiling_with(backend):
        yield graphs


def on_layout(layout, function, start=on_kept_ranks):
    """Each rank's result of `function()`. `single` runs in this process.

    A function that changes its process for good, or needs a new one, must pass `start=on_ranks`.
    """
    return [function()] if layout == "single" else start(ParallelDims.parse(layout).processes, function)


def train(task, layout="single", hooks=(), **settings):
    """Run to the end, or to `stop_after`. All ranks must end with the same weights and log."""

    def run():
        recorder = Recorder()
        trainer = make_trainer(task, [*hooks, recorder], layout=layout, **settings)
        trainer.fit()
        ema = trainer.weights(ema=True) if trainer.config.ema else None
        return Result(trainer.step, trainer.weights(), ema, recorder.lines)

    first, *others = on_layout(layout, run)
    for other in others:
        assert_same_run(other, first)
    return first


def allocated_peak(work):
    """The most bytes of new tensors that were alive at once during `work()`."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def assert_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=0)


def assert_lines(actual, expected, tolerance=0.0):
    assert [list(line) for line in actual] == [list(line) for line in expected]
    for line, other in zip(actual, expected, strict=True):
        for name, value in line.items():
            assert value == other[name] or abs(value - other[name]) <= tolerance * max(1, abs(value)), (
                name,
                line,
                other,
            )


def assert_same_run(actual, expected, tolerance=0.0):
    """With no tolerance, bit for bit. A resumed run's lines are held to the end of the other's."""
    assert actual.step == expected.step
    assert actual.lines, "nothing was logged"
    assert len(actual.lines) <= len(expected.lines)
    assert_weights(actual.weights, expected.weights, tolerance)
    assert_weights(actual.ema or {}, expected.ema or {}, tolerance)
    assert_lines(actual.lines, expected.lines[len(expected.lines) - len(actual.lines) :], tolerance)


def without_timing(line):
    return {name: value for name, value in line.items() if not name.startswith("speed/")}


def logged(run_dir):
    """metrics.jsonl without the timing."""
    return [without_timing(json.loads(line)) for line in (as_path(run_dir) / "metrics.jsonl").read_text().splitlines()]
