"""BatchNorm across ranks, and that only real forwards of steps that count change buffers."""

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

SGD = {"optimizer": {"name": "momentum", "lr": 0.05}, "duration": "5 steps", "data": {"shuffle": False}}


def images_task():
    def model():
        return nn.Sequential(
            nn.Unflatten(1, (1, 5, 1)), nn.Conv2d(1, 4, 1), BatchNormAct2d(4), nn.Flatten(), nn.Linear(20, 3)
        )

    return toys.batchnorm_task(model=model)


@pytest.mark.parametrize("task", [toys.batchnorm_task(), images_task()], ids=["plain", "timm subclass"])
@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2"])
def test_sync_batchnorm_is_batchnorm_over_the_whole_batch(layout, task):
    model = toys.seeded(task.model)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 8, 5), torch.optim.SGD(model.parameters(), 0.05, 0.9))
    parallel = {"sync_batchnorm": True, "activation_checkpointing": len(model) == 4}
    run = train(task, layout, batch={"size": 8, "micro": 4}, parallel=parallel, **SGD)
    assert_weights(run.weights, model.state_dict(), 1e-12)


def test_sync_batchnorm_refuses_unequal_shares():
    with pytest.raises(samerun.InputError, match="multiple of 2"):
        train(toys.batchnorm_task(), "ddp=2", batch={"size": 12, "micro": 4}, parallel={"sync_batchnorm": True})


@pytest.mark.parametrize("share", [True, 0.5])
def test_recomputation_changes_neither_buffers_nor_gradients(share):
    def model():  # spectral norm's output depends on the buffers that its forward updates
        model = toys.batchnorm_model(dropout=0.3)
        nn.utils.parametrizations.spectral_norm(model[1][0])
        return model

    task, batch = toys.batchnorm_task(model=model), {"size": 8, "micro": 4}
    recomputed = train(task, batch=batch, parallel={"activation_checkpointing": share}, **SGD)
    assert_same_run(recomputed, train(task, batch=batch, **SGD))


@pytest.mark.parametrize("layout", ["ddp=3", "fsdp=2"])
@pytest.mark.slow
def test_batchnorm_and_ema_resume_bit_for_bit(layout, tmp_path):
    task, settings = toys.batchnorm_task(0.2), {"batch": {"size": 12, "micro": 4}, "ema": {"decay": 0.7}, **SGD}
    train(task, layout, run_dir=tmp_path, stop_after="2 steps", precision="fp32", **settings)
    resumed = train(task, layout, run_dir=tmp_path, precision="fp32", **settings)
    assert_same_run(resumed, train(task, layout, precision="fp32", **settings))


def test_the_model_that_is_scored_is_the_one_that_is_saved():
    task = toys.batchnorm_task()

    def run():
        trainer = make_trainer(task, layout="ddp=3", batch={"size": 12, "micro": 4}, **SGD)
        trainer.fit()
        return trainer.evaluate(), trainer.weights()

    scores, weights = on_layout("ddp=3", run)[0]
    model, (inputs, targets) = toys.batchnorm_model().double().eval(), task.val_data.tensors
    model.load_state_dict(weights)
    assert scores["val/loss"] == pytest.approx(task.criterion(model(inputs.double()), targets).item(), abs=1e-13)
