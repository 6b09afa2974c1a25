"""What is particular to `tp`."""

import pytest
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun
from samerun.tasks.language_model import make_task
from tests import toys
from tests.runs import assert_same_run, train

SHORT = {"duration": "3 steps", "batch": {"size": 4, "micro": 2}, "optimizer": {"name": "momentum", "lr": 0.05}}


@pytest.fixture
def gpt(tmp_path):
    (tmp_path / "text.txt").write_text("the same run on any layout. " * 20)
    return make_task(data=tmp_path / "text.txt", context=8, width=16, depth=2, heads=4, dropout=0.1, val_share=0.1)


def test_built_in_gpt_gives_the_single_process_run(gpt):
    assert_same_run(train(gpt, "tp=2", **SHORT), train(gpt, **SHORT), 1e-12)


def test_tied_embedding_and_head_may_both_be_split():
    def plan(model):
        head = ColwiseParallel(output_layouts=Replicate())
        return toys.tensor_plan(model) | {"embedding": RowwiseParallel(input_layouts=Replicate()), "head": head}

    task = toys.tied_task(randomness=True, tensor_plan=plan)
    assert_same_run(train(task, "tp=2", **SHORT), train(task, **SHORT), 1e-12)


def test_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(gpt):
    with pytest.raises(samerun.InputError, match=r"4 heads of blocks.0.attention.\nSet tp to one of 1, 2, 4"):
        train(gpt, "tp=3", **SHORT)


def with_weight_on_split_activations():
    model = toys.TiedModel()
    model.blocks[0].down = nn.Sequential(nn.PReLU(), model.blocks[0].down)
    return model


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tensor_plan": None}, "needs Task.tensor_plan"),
        ({"tensor_plan": lambda model: {"block.*.up": ColwiseParallel()}}, "matches no module"),
        ({"tensor_plan": lambda model: {"head": ColwiseParallel(output_layouts=Replicate())}}, "are tied"),
        (
            {
                "model": with_weight_on_split_activations,
                "tensor_plan": lambda model: {"blocks.0.up": ColwiseParallel(), "blocks.0.down.1": RowwiseParallel()},
            },
            "different gradients for blocks.0.down.0.weight",
        ),
    ],
)
def test_plan_that_cannot_work_is_refused(fields, message):
    with pytest.raises(samerun.InputError, match=message):
        train(toys.tied_task(**fields), "tp=2", **SHORT)
