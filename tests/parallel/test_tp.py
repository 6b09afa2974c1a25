"""What is particular to `tp`."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun
from samerun.tasks.language_model import make_task
from tests import toys
from tests.runs import assert_same_run, counting_graphs, make_trainer, on_layout, train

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


class Dropping(nn.Module):
    """It drops attention weights, split features, and whole ones both before and after the parts are joined."""

    def __init__(self):
        super().__init__()
        self.query, self.value, self.out = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.dropout = nn.Dropout(0.3)

    def forward(self, x):
        query = self.query(x).unflatten(-1, (-1, 2)).transpose(1, 2)
        value = self.value(self.dropout(x)).unflatten(-1, (-1, 2)).transpose(1, 2)
        fused = nn.functional.scaled_dot_product_attention(query, query, value, dropout_p=0.3 * self.training)
        mixed = self.dropout((query @ query.mT).softmax(-1)) @ value + fused
        return x + self.dropout(self.out(self.dropout(mixed.transpose(1, 2).flatten(2))))


def dropping_task():
    return samerun.Task(
        model=lambda: nn.Sequential(Dropping(), Dropping()),
        train_data=torch.randn(12, 3, 8, generator=torch.Generator().manual_seed(0)),
        loss=lambda model, batch: model(batch).square().mean(),
        tensor_plan=lambda _: {"*.query": ColwiseParallel(), "*.value": ColwiseParallel(), "*.out": RowwiseParallel()},
    )


@pytest.mark.parametrize("options", [{}, {"parallel": {"activation_checkpointing": True}, "randomness": "sample"}])
def test_dropout_on_split_activations_has_one_processs_masks(options):
    assert_same_run(train(dropping_task(), "tp=2", **SHORT | options), train(dropping_task(), **SHORT | options), 1e-12)


def test_stored_run_keeps_its_masks():
    old, single = (train(dropping_task(), layout, defaults="v0.1", **SHORT) for layout in ("tp=2", "single"))
    assert abs(old.lines[-1]["loss"] - single.lines[-1]["loss"]) > 1e-4


@pytest.mark.slow
def test_compiled_dropout_on_split_activations_has_one_processs_masks():
    def run():
        with counting_graphs():
            trainer = make_trainer(dropping_task(), layout="tp=2", compile=True, **SHORT)
            trainer.fit()
        return trainer.weights()

    weights = on_layout("tp=2", run)[0]
    torch.testing.assert_close(weights, train(dropping_task(), **SHORT).weights, atol=1e-12, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")  # in the trial of how the loss is counted
def test_flex_attention_compiles_between_split_layers():
    """As on a GPU with packing. The CPU has only its forward pass."""
    from torch.nn.attention.flex_attention import create_block_mask

    from samerun.text.attention import attend

    class Packed(Dropping):
        def forward(self, x):
            with torch.no_grad():
                heads = self.query(x).unflatten(-1, (-1, 2)).transpose(1, 2)
                mask = create_block_mask(lambda _row, _head, query, key: query >= key, 1, 1, 3, 3, device="cpu")
                mixed = attend(heads, heads, heads, mask, 1.0)
            return self.out(self.dropout(mixed.transpose(1, 2).flatten(2)))

    def run(layout):
        with counting_graphs() as graphs:
            trainer = make_trainer(task, layout=layout, **SHORT | {"duration": "1 step"})
            trainer.fit()
        return trainer.weights(), len(graphs)

    task = dataclasses.replace(dropping_task(), model=lambda: nn.Sequential(Packed()))
    torch.testing.assert_close(on_layout("tp=2", lambda: run("tp=2"))[0], run("single"), atol=1e-12, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_attention_dropout_of_a_transformers_model_with_lora(attention):
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import Qwen3Config, Qwen3ForCausalLM

    from samerun.hf.probing import probe
    from samerun.hf.tensor_plan import tensor_plan

    def model():
        sizes = {"hidden_size": 8, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1, "vocab_size": 9}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.3}
        base = Qwen3ForCausalLM(Qwen3Config(attn_implementation=attention, initializer_range=0.5, **sizes, **heads))
        probe(base, "qwen3").install(base)
        targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
        lora = LoraConfig(r=2, target_modules=targets, lora_dropout=0.3, init_lora_weights=False)
        return inject_adapter_in_model(lora, base)

    tokens = torch.randint(9, (12, 5), generator=torch.Generator().manual_seed(0))
    task = samerun.Task(model=model, train_data=tokens, loss=lambda m, x: m(x, labels=x).loss, tensor_plan=tensor_plan)
    assert_same_run(train(task, "tp=2", **SHORT), train(task, **SHORT), 1e-5)  # it computes parts in float32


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
