"""Optimizers by name against timm's own, and which of them may be split between ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from timm.optim import create_optimizer_v2

import samerun
from samerun.optim.groups import Group
from samerun.optim.optimizers import Builder
from samerun.optim.splitting import needs_of
from samerun.optim.trainable import Trainable
from samerun.tensors.shards import Shard
from tests import toys
from tests.optim.probes import Net, net_task, tiny_task
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, assert_weights, make_trainer, on_layout, train

NAMES = "sgd adam adamc nadam adagrad lion lamb lars adan laprop adafactor adafactorbv lookahead_sgd lookahead_adamw"


def settings_for(name, **optimizer):
    return {
        "duration": "13 steps",  # Lookahead acts on steps 6 and 12
        "batch": {"size": 8, "micro": 4},
        "data": {"shuffle": False},
        "optimizer": {"name": name, "lr": 0.01, "weight_decay": 0.1} | optimizer,
    }


@pytest.mark.parametrize("name", NAMES.split())
def test_named_optimizer_is_timms_and_resumes_bit_for_bit(name, tmp_path):
    task, model, settings = net_task(), toys.seeded(Net), settings_for(name)
    optimizer = create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 8, 13), optimizer)

    unbroken = train(task, **settings)
    train(task, run_dir=tmp_path, stop_after="7 steps", **settings)

    assert_weights(unbroken.weights, model.state_dict(), 1e-12)
    assert_same_run(train(task, run_dir=tmp_path, **settings), unbroken)


@pytest.mark.slow
def test_an_optimizer_that_looks_at_all_tensors_runs_on_rank_0_and_says_so(tmp_path):
    class Summary(samerun.Hook):
        def on_start(self, event):
            self.text = event.summary

    def run(layout, run_dir, steps):
        with torch.compiler.set_stance("force_eager"):  # Kron compiles its own functions
            settings = settings_for("kron") | {"layout": layout, "run_dir": run_dir, "stop_after": f"{steps} steps"}
            (trainer := make_trainer(net_task(), [summary := Summary()], **settings)).fit()
        return trainer.weights(), summary.text

    for steps, layout in (2, "zero=2"), (4, "fsdp=2"):
        weights, summary = on_layout(layout, partial(run, layout, tmp_path, steps))[0]
        assert f"kron needs all tensors at once, so under {layout} rank 0 updates" in summary
    assert_weights(weights, run("single", None, 4)[0], 1e-10)


@pytest.mark.slow
def test_zero_splits_optimizers_that_look_at_whole_tensors(tmp_path):
    task = net_task()
    for name in "lookahead_adan", "adafactor", "lamb":
        settings = settings_for(name)
        train(task, "zero=2", run_dir=tmp_path / name, stop_after="7 steps", **settings)
        assert_same_run(train(task, "zero=2", run_dir=tmp_path / name, **settings), train(task, **settings), 1e-12)


def finest_split(task=None, **settings):
    config = samerun.Config(**{"duration": "1 step", "batch": {"size": 1}} | settings)
    held = {"matrix": Shard.whole(torch.ones(2, 2)), "vector": Shard.whole(torch.ones(2))}
    shapes = {name: shard.shape for name, shard in held.items()}
    whole = Trainable(shapes, held, "nothing", None, None, torch.device("cpu"), "a layout")
    groups, task = [Group(("matrix",), 1.0, 1.0), Group(("vector",), 1.0, 0.0)], task or tiny_task()
    builder = Builder(config.optimizer, 1, config.schedule.weight_decay_end, task.optimizer, groups)
    return needs_of(builder, replace(whole, split="elements"))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[(name, "fsdp=2") for name in ("muon", "lamb")],
        *[pytest.param(name, "tp=2", marks=pytest.mark.slow) for name in ("adafactor", "cadamw", "lamb")],
        *[pytest.param("muon", mesh, marks=pytest.mark.lengthy) for mesh in ("fsdp=2,tp=2", "pp=2,fsdp=2")],
        pytest.param("muon", "ddp=2,fsdp=2", marks=pytest.mark.slow),
    ],
)
def test_optimizer_that_needs_whole_tensors_gives_one_processs_run_where_they_are_split(name, layout, tmp_path):
    task = pipeline_toys.tied_task(depth=2)
    settings = {
        "duration": "6 steps",
        "optimizer": {"name": name, "lr": 0.01, "weight_decay": 0.1},
        "ema": {"decay": 0.8},
    }
    for step, where in (2, layout), (4, "single"), (6, layout):
        run = train(task, where, run_dir=tmp_path, stop_after=f"{step} steps", **settings)
    assert_same_run(run, train(task, **settings), 1e-10)


@pytest.mark.parametrize(
    ("name", "finest"),
    [
        *[(name, "shards") for name in ("sgd", "adam", "lion", "nadamw", "rmsproptf", "lookahead_sgd")],
        *[(name, "tensors") for name in ("lars", "muon", "adafactor", "adamp", "sgdp", "cadamw", "lamb")],
    ],
)
def test_optimizer_is_split_no_finer_than_it_looks(name, finest):
    assert finest_split(optimizer={"name": name, "weight_decay": 0.1}) == finest


def test_splitting_follows_the_optimizers_arguments():
    assert finest_split(optimizer={"name": "lars"}) == "shards"
    assert finest_split(optimizer={"name": "lars"}, schedule={"weight_decay_end": 0.1}) == "tensors"
    assert finest_split(tiny_task(optimizer=torch.optim.Adafactor)) == "tensors"
    assert finest_split(tiny_task(optimizer=torch.optim.RMSprop)) == "shards"
