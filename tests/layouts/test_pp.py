"""A pipeline gives the single-process run."""

from functools import cache

import pytest

from tests.layouts import pipeline_toys
from tests.runs import assert_same_run, train

RECIPE = {
    "duration": "4 steps",
    "schedule": {"name": "cosine", "warmup": "1 step"},
    "clip": {"value": 2.0},
    "ema": {"decay": 0.8},
}
# Adam and clipping both hide a gradient that is off by a constant factor; plain SGD does not.
SGD = {"duration": "3 steps", "optimizer": {"name": "momentum", "lr": 0.01, "weight_decay": 0.1}}


def on(schedule, **parallel):
    return {"parallel": {"pipeline_schedule": schedule, **parallel}}


@cache
def single_run():
    return train(pipeline_toys.tied_task(), **RECIPE)


@pytest.mark.parametrize(
    ("layout", "schedule"),
    [
        *(("pp=2", schedule) for schedule in ("1f1b", "gpipe", "interleaved", "zero-bubble")),
        *((layout, "1f1b") for layout in ("pp=3", "ddp=2,pp=2", "fsdp=2,pp=2", "fsdp=2,tp=2,pp=2")),
    ],
)
def test_pipeline_gives_the_single_process_run_and_trades_checkpoints_with_it(layout, schedule, tmp_path):
    task = pipeline_toys.tied_task()
    train(task, run_dir=tmp_path / "to", stop_after="1 step", **RECIPE)
    train(task, layout, run_dir=tmp_path / "to", stop_after="3 steps", **RECIPE, **on(schedule))
    assert_same_run(train(task, run_dir=tmp_path / "to", **RECIPE), single_run(), 1e-12)
