"""Context parallelism gives the run of one process, in a fraction of its memory."""

import random
from dataclasses import replace

import pytest
import torch

import samerun
from samerun import InputError
from samerun.distributed.world import World
from samerun.tasks.language_model import make_task
from samerun.text.attention import PartMask, attend, first_keys
from samerun.text.row_parts import Cut, RowPart, cutting
from tests import toys
from tests.parallel.language_models import (
    MIXTURE,
    TWO_LAYERS,
    arguments_of,
    assert_one_processes_run,
    assert_plain_loops_weights,
    settings_for,
)
from tests.ranks import on_ranks
from tests.runs import allocated_peak, assert_same_run, counting_graphs, make_trainer, on_layout, train
from tests.tasks.test_every_model import TEXTS
from tests.tasks.test_hugging_face import write_records
from tests.tasks.tiny_models import KINDS, can_be_tiny, tiny_config

RECOMPUTING = {"parallel": {"activation_checkpointing": 0.5}}
ADAMW = {"optimizer": {"lr": 0.01}, "ema": {"decay": 0.5}, "clip": {"value": 0.1}}
MIXES = "ddp=2,cp=2", "zero=2,cp=2", "fsdp=2,cp=2", "tp=2,cp=2", "pp=2,cp=2"


@pytest.mark.parametrize(
    "layout", ["cp=2", "cp=3", "cp=4", pytest.param("fsdp=1,cp=2", marks=pytest.mark.oldest), *MIXES]
)
def test_the_gpt_gets_a_plain_loops_weights(tmp_path, layout):
    """Under cp=3, and under tp with cp, the ranks cannot share the heads evenly."""
    assert_plain_loops_weights(arguments_of(tmp_path, heads=6 if "tp" in layout else 4), layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(
            "mistral", "cp=4", id="a window across parts, and fewer keys than ranks", marks=pytest.mark.oldest
        ),
        pytest.param("gpt_oss", "cp=3", id="sinks, and padded groups of heads"),
        pytest.param("gemma2", "cp=2", id="capped scores"),
        pytest.param("deepseek_v3", "cp=2", id="values narrower than keys"),
        pytest.param("lfm2", "cp=2", id="convolutions", marks=pytest.mark.oldest),
        pytest.param("qwen3_5_text", "cp=2", id="linear attention"),
    ],
)
def test_a_transformers_model_gets_a_plain_loops_weights(tmp_path, kind, layout):
    """Its vocabulary is large enough for the chunked loss."""
    assert_plain_loops_weights(arguments_of(tmp_path, kind, {"vocabulary": 2100}), layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["cp=2", "pp=2", "pp=2,cp=2", "tp=2,cp=2"])
def test_the_router_loss_is_that_of_whole_rows_and_all_layers(tmp_path, layout):
    assert_plain_loops_weights(arguments_of(tmp_path, "qwen3_moe", MIXTURE), layout)


@pytest.mark.parametrize("layout", ["cp=2", *MIXES])
def test_dropout_evaluation_clipping_and_the_ema_are_one_processes(tmp_path, layout):
    arguments = arguments_of(tmp_path, dropout=0.2, packing=layout != "ddp=2,cp=2", val_share=0.3)
    randomness = "sample" if "fsdp" in layout else "micro-batch"
    assert_one_processes_run(arguments, layout, 1e-10, randomness=randomness, **ADAMW, **RECOMPUTING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        ("gpt2", {}, "cp=2"),
        ("opt", {}, "cp=2"),
        ("mixtral", TWO_LAYERS | {"router_jitter_noise": 0.1, "attention_dropout": 0.1}, "cp=2"),
        ("qwen3", {"attention_dropout": 0.1}, "tp=2,cp=2"),
        ("qwen3_5_text", {}, "pp=2,cp=2"),
    ],
)
def test_a_models_dropout_and_that_of_its_adapters_are_one_processes(tmp_path, kind, changes, layout):
    arguments = arguments_of(tmp_path, kind, changes, 2, lora={"rank": 2, "dropout": 0.2}, packing=kind != "opt")
    assert_one_processes_run(arguments, layout, batch={"size": 4, "micro": 2}, **RECOMPUTING)


@pytest.mark.slow
def test_dpo_is_one_processes(tmp_path):
    pairs = [{"prompt": TEXTS[n], "chosen": TEXTS[5], "rejected": TEXTS[n + 2]} for n in (0, 4, 0, 4)]
    data = write_records(tmp_path / "pairs.jsonl", pairs)
    assert_one_processes_run(arguments_of(tmp_path, "llama", TWO_LAYERS, dpo={"beta": 0.5}) | {"data": data}, "cp=2")


@pytest.mark.parametrize("layout", ["pp=2,cp=2"])
def test_a_split_backward_pass_is_one_processes(tmp_path, layout):
    settings = {"pipeline_schedule": "zero-bubble", "pipeline_chunks": 1}
    assert_one_processes_run(arguments_of(tmp_path), layout, 1e-10, parallel=settings)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("kind", [None, "llama"])
def test_compiled_blocks_have_no_more_graphs_than_in_one_process(tmp_path, kind):
    task = make_task(**arguments_of(tmp_path, kind, TWO_LAYERS, **{} if kind else {"dropout": 0.1}))

    def compiled(layout):
        with counting_graphs() as graphs:
            trainer = make_trainer(task, **settings_for(task, layout=layout, compile=True, **RECOMPUTING))
            trainer.fit()
        return trainer.weights(), len(graphs)

    weights, graphs = on_ranks(2, lambda: compiled("cp=2"))[0]
    expected, fewest = compiled("single")
    torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
    assert 0 < graphs <= fewest


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", [None, "gpt2", "qwen3", "lfm2"])
def test_inductor_gives_the_same_run(tmp_path, kind):
    arguments = arguments_of(tmp_path, kind, **{"lora": {"rank": 2, "dropout": 0.1}} if kind == "gpt2" else {})
    task = make_task(**arguments | ({} if kind else {"dropout": 0.1}))
    settings = settings_for(task, precision="fp32", **RECOMPUTING)
    assert_same_run(train(task, "cp=2", compile=True, **settings), train(task, **settings), 1e-4)


def test_a_term_of_the_users_own_counts_once(tmp_path):
    task = make_task(**arguments_of(tmp_path))

    def with_penalty(model, batch):
        loss = task.loss(model, batch)
        return samerun.Mean(loss.total + loss.count * model.norm.weight.square().sum(), loss.count)

    penalised, settings = replace(task, loss=with_penalty), settings_for(task)
    assert_same_run(train(penalised, "cp=2", **settings), train(penalised, **settings), 1e-10)


def test_a_rank_computes_a_loss_alone_in_inference(tmp_path):
    task = make_task(**arguments_of(tmp_path))
    batch = torch.utils.data.default_collate([task.train_data[0]])

    class Scoring(samerun.Hook):
        def after_forward(self, event):
            if torch.distributed.get_rank() == 0:
                with event.trainer.inference() as model:
                    self.loss = task.loss(model, batch).total.item()

    def run():
        make_trainer(task, [hook := Scoring()], **settings_for(task, layout="cp=2", duration="1 steps")).fit()
        return getattr(hook, "loss", None)

    expected = task.loss(toys.seeded(task.model).double(), batch).total.item()
    assert on_layout("cp=2", run)[0] == pytest.approx(expected, abs=1e-10)


@pytest.mark.slow
def test_attention_on_parts_is_attention_on_whole_rows():
    """For any numbers of heads, keys and tokens, also with fewer tokens than ranks."""

    def run():
        generator, rank = random.Random(0), World.join(60).rank
        for seed in range(40):
            torch.manual_seed(seed)
            rows, length, keys, group = (generator.randint(1, most) for most in (2, 14, 5, 4))
            whole = [torch.randn(rows, length, n, 4, dtype=torch.float64) for n in (keys * group, keys, keys)]
            positions = torch.arange(length).expand(rows, -1) % generator.randint(1, 9)
            starts, sinks = first_keys(positions, generator.choice([None, 3])), torch.randn(keys * group).double()
            part, results = RowPart(rows, length, rank, 3), []
            for cut, mask in (part.cut, PartMask(starts, part)), (torch.clone, starts):
                given = [cut(tensor).requires_grad_() for tensor in whole]
                with cutting(Cut(rank, 3, None)):
                    output = attend(*(t.transpose(1, 2) for t in given), mask, 0.5, None, sinks).transpose(1, 2)
                    results.append([output, *torch.autograd.grad(output, given, cut(whole[0]))])
            torch.testing.assert_close(results[0], [*map(part.cut, results[1])], atol=1e-12, rtol=0)

    on_ranks(3, run)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, pytest.param("qwen3", marks=pytest.mark.lengthy)])
def test_four_ranks_each_need_a_third_of_the_activations_of_a_long_row(tmp_path, kind):
    data = write_records(tmp_path / "long.jsonl", [{"text": text} for text in TEXTS * 400])
    changes = {"max_position_embeddings": 16384, "intermediate_size": 192, "vocabulary": 2100}
    shape = {} if kind else {"width": 32, "dropout": 0.1}
    task = make_task(**arguments_of(tmp_path, kind, changes, **shape) | {"data": data, "context": 16384})

    def peak(layout):
        trainer = make_trainer(task, layout=layout, batch={"size": 1}, duration="1 steps", precision="fp32")
        return allocated_peak(trainer.fit)

    assert max(on_ranks(4, lambda: peak("cp=4"))) <= 0.35 * peak("single")


def refusal(task, layout="cp=1", **settings):
    def run():
        with pytest.raises(InputError) as caught:
            make_trainer(task, layout=layout, **{"batch": {"size": 1}} | settings).fit()
        return str(caught.value)

    return on_ranks(1, run)[0]


def test_another_task_is_refused():
    assert "language-model" in refusal(toys.tied_task())


def test_a_loss_that_cuts_no_row_is_refused(tmp_path):
    task = replace(make_task(**arguments_of(tmp_path)), loss=lambda model, batch: model(batch["tokens"]).mean())
    assert "runs the model on whole rows" in refusal(task)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cause"), [("bloom", "one document at a time"), ("gpt_neo", "cannot be cut")])
def test_a_model_whose_rows_cannot_be_cut_is_refused(tmp_path, kind, cause):
    assert cause in refusal(make_task(**arguments_of(tmp_path, kind)))


REFUSED = [
    *("big_bird", "bigbird_pegasus", "blenderbot", "blenderbot-small", "bloom", "deepseek_v4", "doge"),
    *("git", "gpt_neo", "gpt_neox_japanese", "inkling2_loop_text", "inkling2_text", "inkling_text", "marian"),
    *("megatron-bert", "mpt", "mvp", "openai-gpt", "pegasus", "phimoe", "rembert"),
    *("roformer", "trocr", "xglm", "xlstm"),
]


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", [kind for kind in KINDS if can_be_tiny(kind)])
def test_any_model_gives_one_processes_run_or_is_refused(tmp_path, kind):
    try:
        assert_one_processes_run(arguments_of(tmp_path, kind), "cp=2", duration="1 steps", **RECOMPUTING)
    except InputError as error:
        assert kind in REFUSED or error.setting == "task_args.model"
    else:
        assert kind not in REFUSED


WITH_ROUTER_LOSS = (
    "mixtral",
    "gpt_oss",
    "qwen2_moe",
    "qwen3_next",
    "qwen3_5_moe_text",
    "olmoe",
    "granitemoe",
    "granitemoehybrid",
    "jamba",
    "minimax",
)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=pytest.mark.slow if kind == "qwen3_next" else pytest.mark.lengthy)
        for kind in WITH_ROUTER_LOSS
        if kind in KINDS
    ],
)
def test_other_router_losses_are_one_processes(tmp_path, kind):
    """Only some parts of a row have padding, which the mask of a hybrid's layers would show."""
    layout = "pp=2,cp=2" if tiny_config(kind).get_text_config(decoder=True).base_model_pp_plan else "cp=2"
    arguments = arguments_of(tmp_path, kind, {"output_router_logits": True, "router_aux_loss_coef": 0.5})
    assert_one_processes_run(arguments, layout, 1e-5, **RECOMPUTING)
