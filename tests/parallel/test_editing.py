"""A hook edits a split weight as it would a whole one."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun
from tests.parallel.test_ep import own_model
from tests.runs import assert_weights, make_trainer, on_layout, train

SETTINGS = {"duration": "1 steps", "batch": {"size": 4, "micro": 1}, "optimizer": {"name": "sgd", "lr": 0.01}}


def copy_one(weight):
    weight[1] = weight[6]


def assign_plain(weight):
    weight[[0, 7], 1] = torch.arange(weight[0, 0].numel(), dtype=weight.dtype).view(weight.shape[2:])


def add_to_slice(weight):
    weight.data[2:5] += 1


def edit_after_the_whole_has_changed(weight):
    one, other = weight[3], weight[4]
    weight[5].mul_(2)
    one.zero_()
    other.fill_(2)


EDITS = [
    lambda weight: weight[5].zero_(),
    lambda weight: weight.data[2].mul_(2),
    lambda weight: weight[3][1].data.fill_(1),
    lambda weight: weight[:, 2].neg_(),
    lambda weight: weight.narrow(0, 1, 5)[2].add_(1),
    lambda weight: weight.chunk(2)[1].mul_(3),
    lambda weight: weight[[1, 2]].zero_(),  # a copy, in one process too
    lambda weight: (weight[6] * 2).zero_(),
    lambda weight: nn.init.normal_(weight[7]),
    lambda weight: weight.mul_(torch.arange(len(weight)).view(-1, *[1] * (weight.ndim - 1))),
    copy_one,
    assign_plain,
    add_to_slice,
    edit_after_the_whole_has_changed,
]


class Editing(samerun.Hook):
    def after_step(self, event):
        layer = event.model.model.layers[0]
        with torch.no_grad():
            for weight in layer.mlp.experts.down_proj, layer.self_attn.q_proj.weight, layer.self_attn.o_proj.weight:
                for number, edit in enumerate(EDITS):
                    edit(weight)
                    event.log(f"sum_{weight.ndim}_{number}", weight.abs().sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [pytest.param("fsdp=2,ep=2", marks=pytest.mark.oldest), "fsdp=3", "fsdp=4,ep=2", "fsdp=2,tp=2"]
)
def test_edits_of_parts_reach_the_shards(layout):
    """torch 2.11 raises an error of its own for an index into a dimension that two factors split."""

    def plan(_model):
        return {"*.[qkv]_proj": ColwiseParallel(), "*.o_proj": RowwiseParallel()}

    def model():
        built = task.model()
        for layer in built.model.layers:
            layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()
        return built

    task = own_model(num_local_experts=8)
    split = replace(task, model=model, tensor_plan=plan)
    actual, expected = (train(split, where, [Editing()], **SETTINGS) for where in (layout, "single"))
    assert_weights(actual.weights, expected.weights, 1e-6)
    assert actual.lines[-1] == pytest.approx(expected.lines[-1], rel=1e-6)


@pytest.mark.parametrize("read", [lambda norm: norm.item(), float, "{:.2f}".format])
def test_a_number_from_one_ranks_part_is_refused(read):
    class Reading(samerun.Hook):
        def after_step(self, event):
            with pytest.raises(samerun.InputError, match="only its own part"):
                read(event.model.weight.norm())
            self.norm = read(event.model.weight.norm().full_tensor())

    def run():
        task = samerun.Task(
            model=lambda: nn.Linear(3, 4), train_data=[(torch.ones(3), 1)] * 4, criterion=nn.CrossEntropyLoss()
        )
        (trainer := make_trainer(task, [hook := Reading()], layout="fsdp=2", **SETTINGS)).fit()
        return float(hook.norm), trainer.weights()["weight"].norm().item()

    for norm, expected in on_layout("fsdp=2", run):
        assert norm == pytest.approx(expected, abs=0.01)
