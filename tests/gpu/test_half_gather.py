"""Under autocast, fsdp gathers the weights of a language model's blocks in 16 bits, and gives the same bits."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from samerun import Mean
from samerun.config.layout import ParallelDims
from samerun.device.precision import is_cast_only
from samerun.model.forwards import Forwards
from samerun.model.layers import autocast_experts
from samerun.parallel import fsdp, half_gather
from samerun.tasks.language_model import make_task
from tests.gpu import DEVICE
from tests.ranks import on_ranks
from tests.runs import make_trainer
from tests.tasks.test_hugging_face import KNOWN, save_model, sentences, write_records

RUN = {"duration": "2 steps", "batch": {"size": 8, "micro": 1}, "precision": "bf16", "deterministic": True}


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "data.jsonl", [{"text": text} for text in sentences(60)])


def gathered_bytes(task, layout, **settings):
    """What a rank sent for each gather of a block in training. The weights must be those of gathers in fp32."""

    def weights():
        trainer = make_trainer(task, layout=layout, **RUN | settings)
        trainer.fit()
        return trainer.weights()

    def run():
        with mock.patch.object(half_gather, "all_gather_flat", wraps=half_gather.all_gather_flat) as gather:
            halved = weights()
        with mock.patch.object(fsdp, "is_cast_only", lambda *_: False):
            assert_close(halved, weights(), atol=0, rtol=0)
        return {call.args[1].nbytes for call in gather.mock_calls}

    return on_ranks(ParallelDims.parse(layout).processes, run)[0]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("fsdp=2", {}),
        pytest.param("fsdp=3", {"precision": "fp16"}, marks=pytest.mark.lengthy),
        pytest.param("fsdp=2", {"parallel": {"activation_checkpointing": True}}, marks=pytest.mark.slow),
        pytest.param("fsdp=2,tp=2", {}, marks=pytest.mark.lengthy),
        pytest.param("fsdp=2,pp=2", {}, marks=pytest.mark.lengthy),
    ],
)
def test_a_block_is_gathered_in_half_the_bytes(layout, settings, data):
    dims = ParallelDims.parse(layout)
    (sent,) = gathered_bytes(make_task(data=data, context=32, width=64, depth=2), layout, **settings)
    assert sent / (4 * 12 * 64**2 / dims.fsdp / (dims.tp or 1)) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("kind", ["weights in the loss", "no autocast"])
def test_code_that_sees_more_than_the_cast_gets_whole_weights(kind, data):
    def loss(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=kind != "no autocast"):
            own = task.loss(model, batch)
        penalty = sum(block.mlp.up.weight.square().sum() for block in model.blocks) if "weights" in kind else 0
        return Mean(own.total + penalty, own.count)

    task = make_task(data=data, context=32, width=64, depth=2, val_share=0)
    assert max(gathered_bytes(replace(task, loss=loss), "fsdp=2")) == 4 * (12 * 64**2 + 2 * 64) / 2


def test_inference_shows_the_weights_unrounded(data):
    def run():
        trainer = make_trainer(make_task(data=data, context=32, width=64, depth=2), layout="fsdp=2", **RUN)
        trainer.fit()
        with trainer.inference() as model:
            shown = model.blocks[0].mlp.up.weight.cpu().clone()
        return torch.equal(shown, trainer.weights()["blocks.0.mlp.up.weight"])

    assert on_ranks(2, run) == [True, True]


@pytest.mark.parametrize("kind", [kind for kind in KNOWN if kind != "gpt2"])  # whose layers are no nn.Linear
def test_rounding_the_declared_weights_of_a_family_changes_no_bit(kind, tmp_path, data):
    def gradients():
        model.zero_grad()
        torch.manual_seed(0)
        with forwards.installed(), torch.autocast("cpu", torch.bfloat16):
            total = task.loss(model, default_collate([task.train_data[0]])).total
        total.backward()
        return [total, *(weight.grad for weight in model.parameters())]

    lora = {"rank": 2} if kind == "qwen3" else None
    task = make_task(model=save_model(tmp_path / kind, kind), data=data, context=32, val_share=0, lora=lora)
    model, forwards = task.model(), Forwards()
    autocast_experts(model, forwards)
    before = gradients()
    blocks = [module for module in model.modules() if type(module).__name__.endswith("Layer")]
    inner = [module for block in blocks for module in block.modules()]
    declared = [weight for m in inner for name, weight in m.named_parameters(recurse=False) if is_cast_only(m, name)]
    for weight in declared:
        weight.data = weight.data.bfloat16().float()
    assert declared and any(weight.ndim == 3 for weight in declared) == ("moe" in kind or kind == "mixtral")
    assert_close(gradients(), before, atol=0, rtol=0)
