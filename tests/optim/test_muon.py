"""Which parameters get Muon. The oracle is a plain loop with timm's orthogonalisation and PyTorch's AdamW."""

import pytest
import torch
from timm.optim import create_optimizer_v2
from timm.optim.muon import _COEFFICIENTS, MUON_EPS, zeropower_via_newtonschulz
from torch import nn

import samerun
from samerun.optim.groups import Grouping, make_groups
from samerun.tasks.language_model.model import GPT
from tests import toys
from tests.runs import assert_weights, make_trainer, train

QUINTIC = _COEFFICIENTS["quintic"]
SETTINGS = {
    "duration": "4 steps",
    "batch": {"size": 8, "micro": 4},
    "data": {"shuffle": False},
    "optimizer": {"name": "muon", "lr": 0.02, "weight_decay": 0.1},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.experts = nn.Linear(8, 6), nn.Parameter(torch.randn(3, 6, 8) / 3)

    def forward(self, hidden):
        return hidden + (self.linear(hidden) @ self.experts).tanh().sum(0)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks, self.last = nn.Embedding(9, 8), nn.Sequential(Block(), Block()), nn.Linear(8, 5)

    def forward(self, tokens):
        return self.last(self.blocks(self.table(tokens)))


def mixture_task():
    data = [(torch.tensor(number % 9), torch.tensor(number % 5)) for number in range(24)]
    return samerun.Task(model=Mixture, train_data=data, criterion=nn.CrossEntropyLoss())


def plain_weights():
    model = toys.seeded(Mixture)
    momenta = {
        weight: torch.zeros_like(weight) for block in model.blocks for weight in (block.linear.weight, block.experts)
    }
    biases = [tensor for tensor in model.parameters() if tensor.ndim == 1]
    groups = [{"params": [model.table.weight, model.last.weight]}, {"params": biases, "weight_decay": 0.0}]
    adamw = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=MUON_EPS, weight_decay=0.1)

    @torch.no_grad()
    def step_muon():
        for weight, momentum in momenta.items():
            # It takes the last two dimensions for the matrix.
            update = zeropower_via_newtonschulz(momentum.lerp_(weight.grad, 0.1), 5, QUINTIC)
            weight.mul_(1 - 0.02 * 0.1).sub_(update.double(), alpha=0.02 * 0.2 * max(weight.shape[-2:]) ** 0.5)
        model.zero_grad()

    toys.plain_loop(model, toys.whole_batches(mixture_task().train_data, 8, 4), adamw, after_step=step_muon)
    return model.state_dict()


def test_hidden_matrices_and_each_expert_get_muon_and_the_rest_adamw(tmp_path):
    single = train(mixture_task(), **SETTINGS)
    assert_weights(single.weights, plain_weights(), 1e-10)
    for step, layout in (2, "fsdp=2"), (3, "single"), (4, "fsdp=2"):
        run = train(mixture_task(), layout, run_dir=tmp_path, stop_after=f"{step} steps", **SETTINGS)
    assert_weights(run.weights, single.weights, 1e-10)


def test_a_run_of_the_first_release_leaves_the_choice_to_timm():
    task, model = mixture_task(), toys.seeded(Mixture)
    optimizer = create_optimizer_v2(model, "muon", lr=0.02, weight_decay=0.1)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 8, 4), optimizer)
    assert_weights(train(task, defaults="v0.1", **SETTINGS).weights, model.state_dict(), 1e-9)


def groups_of(model, **optimizer):
    settings = samerun.Config(**SETTINGS | {"optimizer": SETTINGS["optimizer"] | optimizer}).optimizer
    groups = make_groups(model, [], {"main": Grouping(settings)})["main"]
    return {name: group for group in groups for name in group.names}


def gpt_oss():
    from tests.tasks.tiny_models import tiny_model

    return tiny_model("gpt_oss")


def vit():
    import timm

    return timm.create_model("test_vit", depth=1)


@pytest.mark.parametrize(
    ("build", "matrices", "stacks"),
    [
        (lambda: GPT(vocabulary=32, width=8, depth=1, heads=2), ["qkv", "out", "up", "down"], []),
        (gpt_oss, ["q_proj", "k_proj", "v_proj", "o_proj", "router"], ["gate_up_proj", "down_proj"]),
        (vit, ["proj", "qkv", "fc1", "fc2"], []),
    ],
)
def test_embeddings_heads_and_biases_of_real_models_do_not_get_muon(build, matrices, stacks):
    groups = groups_of(build())
    for algorithm, expected in ("Muon", matrices), ("Muon on each matrix", stacks):
        names = [name for name, group in groups.items() if group.algorithm == algorithm]
        assert {name.removesuffix(".weight").rpartition(".")[2] for name in names} == set(expected)


def test_settings_move_a_parameter_and_set_adamws_lr():
    rules = [{"match": "last.weight", "args": {"use_muon": True}}, {"match": "*.experts", "args": {"use_muon": False}}]
    groups = groups_of(Mixture(), groups=rules)
    assert [groups[name].algorithm for name in ("last.weight", "blocks.0.experts")] == ["Muon", "AdamW"]
    with pytest.raises(samerun.InputError, match="no matrix"):
        groups_of(Mixture(), groups=[{"match": "last.*", "args": {"use_muon": True}}])

    for optimizer, lr in ({"lr": 1e-4}, 1e-4), ({}, 1e-3), ({"args": {"fallback_lr_scale": 0.5}}, 0.01):
        settings = SETTINGS | {"duration": "1 step", "optimizer": SETTINGS["optimizer"] | optimizer}
        start = make_trainer(mixture_task(), **settings).weights()["last.bias"]
        change = train(mixture_task(), **settings).weights["last.bias"] - start
        assert change.abs().max().item() == pytest.approx(lr, rel=1e-3)  # Adam's first step is its lr
