"""`zero` beside the factors that split the model."""

import pytest
import torch

from tests import toys
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

LAYOUTS = ["zero=2,tp=2", "zero=2,pp=2", "zero=2,fsdp=2"]
TASK = toys.tied_task(layers=pipeline_toys.tied_layers)
SETTINGS = {"duration": "4 steps", "data": {"shuffle": False}, "ema": {"decay": 0.5}}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run_that_leaves_the_layout_and_comes_back_is_the_plain_loop(layout, tmp_path):
    settings = SETTINGS | {"optimizer": {"name": "momentum", "lr": 0.05, "weight_decay": 0.1}, "run_dir": tmp_path}
    for where, step in (layout, 2), ("single", 3), (layout, 4):
        run = train(TASK, where, stop_after=f"{step} steps", **settings)
    model = toys.seeded(TASK.model)
    optimizer = torch.optim.SGD(toys.decay_groups(model, 0.1), 0.05, 0.9)
    toys.plain_loop(model, toys.whole_batches(TASK.train_data, 12, 4), optimizer)
    assert_weights(run.weights, model.state_dict(), 1e-12)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_clipping_and_the_ema_are_those_of_single(layout, optimizer):
    settings = SETTINGS | {"optimizer": {"name": optimizer, "lr": 0.01}, "clip": {"value": 0.5}}
    assert_same_run(train(TASK, layout, **settings), train(TASK, **settings), 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_has_half_the_optimizer_state_that_it_has_under_ddp(layout):
    def state(layout):
        (trainer := make_trainer(TASK, layout=layout, duration="1 step")).fit()
        return sum(entry["exp_avg"].numel() for entry in trainer._run.phases[0].updater.optimizer.state.values())

    for own, whole in on_layout(layout, lambda: (state(layout), state(layout.replace("zero", "ddp")))):
        assert 0.4 < own / whole < 0.6
