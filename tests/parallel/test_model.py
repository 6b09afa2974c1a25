"""How the user's model is built, cut into blocks, seeded and left."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, counting_graphs, make_trainer, train

SHORT = {"duration": "3 steps"}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (toys.TiedModel, ["blocks.0", "blocks.1", "blocks.2"]),
        (toys.batchnorm_model, ["1", "2"]),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []),
        (lambda: timm.create_model("resnet18"), [f"layer{i}.{j}" for i in range(1, 5) for j in range(2)]),
    ],
)
def test_default_blocks_are_the_repeated_composite_children(model, expected):
    built = make_trainer(toys.tied_task(model=model))._placed.model
    assert [name for name, module in built.module.named_modules() if module in built.blocks] == expected


def test_instance_is_trained_in_place_and_stays_a_plain_model():
    model = toys.TiedModel(0.1)
    trainer = make_trainer(toys.tied_task(model=model), parallel={"activation_checkpointing": True}, **SHORT)
    for _ in trainer.steps():
        assert_weights(pickle.loads(pickle.dumps(model)).state_dict(), trainer.weights())
    assert not any("forward" in vars(module) for module in model.modules())
    assert_weights(copy.deepcopy(model).state_dict(), trainer.weights())


def test_only_wholly_frozen_submodules_stay_in_eval_mode():
    model = toys.batchnorm_model(0.1)
    model[1:].eval()
    make_trainer(toys.batchnorm_task(model=model), optimizer={"freeze": ["1.*", "2.1.bias"]}, **SHORT).fit()
    assert [module.training for module in model[1]] == [False] * 4
    assert [module.training for module in model[2]] == [True] * 4
    assert model[1][1].num_batches_tracked == 0


def test_sixteen_bit_weights_are_widened_unless_they_are_frozen():
    task = toys.tied_task(model=lambda: toys.TiedModel().bfloat16())
    weights = train(task, precision="bf16", optimizer={"freeze": ["*.up.*"]}, **SHORT).weights
    assert {name for name, tensor in weights.items() if tensor.dtype == torch.bfloat16} == {
        name for name in weights if ".up." in name
    }


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random()


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def test_callers_generators_are_as_it_left_them_and_do_not_matter():
    task = toys.tied_task(randomness=True)
    seed_all(7)
    expected = [draws() for _ in range(5)]
    seed_all(7)
    trainer = make_trainer(task, **SHORT)
    seen = [draws(), *(draws() for _ in trainer.steps())]
    trainer.evaluate()
    assert [*seen, draws()] == expected
    assert_weights(trainer.weights(), train(task, **SHORT).weights)


def test_each_call_of_a_block_draws_anew_from_every_generator():
    seen = []

    class Drawing(toys.Block):
        def forward(self, hidden):
            seen.extend(draws())
            return super().forward(hidden)

    def model():
        model = toys.TiedModel()
        model.blocks = nn.ModuleList([block := Drawing(0.0), Drawing(0.0), block])
        return model

    train(toys.tied_task(model=model, val_data=None), **SHORT)
    assert len(set(seen)) == len(seen) == 3 * 3 * 6 * 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_models_own_recomputation_replays_its_keys(use_reentrant):
    def loss_with(call):
        def loss(model, batch):
            hidden = model.embedding(batch[0])
            for block in [*model.blocks, *model.blocks]:
                hidden = call(block, hidden)
            return samerun.Mean(hidden.square().sum(), hidden.numel())

        return toys.tied_task(randomness=True, loss=loss, val_data=None)

    recomputed = loss_with(lambda block, hidden: checkpoint(block, hidden, use_reentrant=use_reentrant))
    assert_same_run(train(recomputed, **SHORT), train(loss_with(lambda block, hidden: block(hidden)), **SHORT), 1e-13)


def test_recomputation_runs_the_given_share_of_blocks_twice():
    calls = []

    def model():
        model = toys.TiedModel(depth=4)
        for block in model.blocks:
            block.up.register_forward_hook(lambda *_: calls.append(1))
        return model

    task, parallel = toys.tied_task(model=model, val_data=None), {"activation_checkpointing": 0.5}
    train(task, duration="1 step", batch={"size": 2}, parallel=parallel)
    assert len(calls) == 4 + 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": lambda: "gpt"}, "must build an nn.Module"),
        ({"model": lambda: nn.LazyLinear(3)}, "is lazy"),
        ({"model": lambda: nn.Embedding(2, 2, sparse=True)}, "sparse"),
        ({"model": lambda: nn.DataParallel(nn.Linear(2, 2))}, "Give the plain model"),
        ({"model": nn.ReLU}, "no parameter left to train"),
        ({"blocks": lambda model: [nn.Linear(2, 2)]}, "no submodule"),
        ({"blocks": lambda model: [model.blocks[0], model.blocks[0].up]}, "inside it"),
        ({"train_data": []}, "train_data is empty"),
        ({"loss": nn.CrossEntropyLoss()}, "Give it as criterion"),
        ({"loss": max, "criterion": nn.MSELoss()}, "both criterion and loss"),
        ({"processor": "bert-base-uncased"}, "has no save_pretrained"),
        ({"criterion": nn.CrossEntropyLoss}, "Give an instance"),
    ],
)
def test_task_that_cannot_work_is_refused(fields, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(toys.tied_task(**fields))


def test_stock_transformer_encoder_is_evaluated_in_bf16():
    def model():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        return nn.Sequential(nn.Embedding(toys.VOCABULARY, 8), nn.TransformerEncoder(layer, 2))

    task = toys.tied_task(model=model, loss=lambda model, batch: samerun.Mean(model(batch[0])[:, 0, 0].sum(), 1))
    low, full = (make_trainer(task, precision=name).evaluate() for name in ("bf16", "fp32"))
    assert low == pytest.approx(full, abs=0.05)
    assert torch.backends.mha.get_fastpath_enabled()


def test_validation_data_that_cannot_work_fails_before_the_first_step():
    trainer = make_trainer(toys.batchnorm_task(val_data=[(torch.ones(4), 0)]), **SHORT)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        trainer.fit()
    assert trainer.step == 0


@pytest.mark.slow
def test_blocks_of_each_size_are_compiled_once_and_for_their_own_shapes():
    def model():
        sizes = [5, *(width for width in range(6, 16) for _ in "abc")]
        return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.Tanh()) for pair in itertools.pairwise(sizes)))

    task = toys.batchnorm_task(model=model, val_data=None)
    with counting_graphs() as graphs:
        assert_same_run(train(task, compile=True, duration="2 steps"), train(task, duration="2 steps"), 1e-12)
    assert graphs == [False] * 20
