"""Without `batch.micro`, a layout splits the batch where that cannot change the run, and else refuses."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.utils.data import DataLoader, default_collate

import samerun
from tests import toys
from tests.parallel import pipeline_toys
from tests.ranks import on_kept_ranks
from tests.runs import assert_same_run, assert_weights, make_trainer, train

WHOLE = {"batch": {"size": 12}, "duration": "4 steps", "eval": {"every": "2 steps"}}


def test_a_run_hops_between_layouts_with_the_same_settings_and_is_the_plain_loop(tmp_path):
    data, model = toys.Sequences(50), toys.seeded(toys.TiedModel)
    toys.plain_loop(model, toys.whole_batches(data, 12, 4), AdamW(toys.decay_groups(model, 0.1), 0.01))
    task = toys.tied_task(layers=pipeline_toys.tied_layers, train_data=DataLoader(data, batch_size=12))
    for step, layout in enumerate(["single", "ddp=2", "pp=2", "fsdp=2"], 1):
        result = train(task, layout, run_dir=tmp_path, stop_after=f"{step} steps", **WHOLE)
    assert_weights(result.weights, model.state_dict(), 1e-12)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (toys.tied_task(randomness=True), {"randomness": "sample"}),
        (toys.batchnorm_task(), {"parallel": {"sync_batchnorm": True}}),
    ],
)
def test_dropout_by_sample_and_synchronised_batchnorm_are_split(task, settings):
    assert_same_run(train(task, "ddp=2", **WHOLE | settings), train(task, **WHOLE | settings), 1e-12)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


class Noise(samerun.Hook):
    def before_forward(self, event):
        event.batch[0].add_(torch.randn_like(event.batch[0]))


def task_of(*layers, **fields):
    return toys.batchnorm_task(model=lambda: nn.Sequential(*(layer() for layer in layers), nn.Linear(5, 3)), **fields)


def scaled_by(number):
    return lambda model, batch: samerun.Mean(model(batch[0]).square().sum() * number(), len(batch[0]))


def centred(model, batch):
    output = model(batch[0])
    return samerun.Mean((output - output.mean(0)).square().sum(), len(output))


def instance_norm():
    return nn.Sequential(nn.Unflatten(1, (1, 5)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten())


def shuffling(samples):
    return default_collate(random.sample(samples, len(samples)))


CASES = {
    "dropout": (task_of(nn.Dropout), "draws random numbers for each"),
    "dropout in a block": (toys.tied_task(randomness=True), "draws random numbers for each"),
    "random": (task_of(loss=scaled_by(lambda: random.random())), "draws random numbers for each"),
    "numpy": (task_of(loss=scaled_by(lambda: np.random.rand())), "draws random numbers for each"),
    "hook": (task_of(), "draws random numbers for each"),
    "collate": (task_of(collate=shuffling), "collate draws"),
    "BatchNorm": (toys.batchnorm_task(), "1.1 is a BatchNorm"),
    "InstanceNorm": (task_of(instance_norm), "updates 0.1.running_mean"),
    "buffer": (task_of(Counting, Counting, blocks=lambda model: model[:2]), "updates [01].calls"),
    "coupled loss": (task_of(loss=centred), "the loss couples"),
    "exact": (task_of(), "under exact"),
}


@pytest.mark.parametrize("name", CASES)
def test_what_would_be_another_run_is_refused_and_goes_on_with_a_size(name, tmp_path):
    (task, cause), layout = CASES[name], "pp=2" if name == "buffer" else "ddp=2"
    hooks, settings = [Noise()] * (name == "hook"), WHOLE | {"run_dir": tmp_path, "exact": name == "exact"}
    train(task, hooks=hooks, stop_after="1 step", **settings)

    def refused():
        message = rf"{cause}.*\nSet batch.micro=6, .*accept_changes=\[batch.micro\]"
        with pytest.raises(samerun.SamerunError, match=message):
            make_trainer(task, hooks, layout=layout, **settings).fit()

    on_kept_ranks(2, refused)
    way_on = {"batch": {"size": 12, "micro": 6}, "resume": {"accept_changes": ["batch.micro"]}}
    assert train(task, layout, hooks, **settings | way_on).lines[0]["step"] == 2
