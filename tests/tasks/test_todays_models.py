"""The families that people tune today: on other layouts, with adapters, exported, and in the memory of a Qwen3."""

import pytest
from transformers import AutoTokenizer

from samerun import InputError
from samerun.tasks.language_model import export_folder, make_task
from tests.ranks import on_ranks
from tests.runs import assert_weights, counting_graphs, make_trainer
from tests.tasks.test_every_model import TEXTS
from tests.tasks.test_hugging_face import own_loss, write_records
from tests.tasks.tiny_models import KINDS, can_be_tiny, save_tiny, tiny_config

TODAYS = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "gpt_oss", "olmo3", "olmo_hybrid", "lfm2", "llama4"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "jamba", "bamba", "mamba2"),
]
# Transformers' plan for the last splits an MLP that takes a mean over its width, which would be wrong.
IN_CI = "lfm2", "gemma4", "gemma3n_text"
RUN = {"duration": "2 steps", "batch": {"size": 2, "micro": 1}, "optimizer": {"name": "sgd", "lr": 0.01}}


def cases(kinds):
    return [
        pytest.param(kind, marks=pytest.mark.slow if kind in IN_CI else pytest.mark.lengthy)
        for kind in kinds
        if can_be_tiny(kind)
    ]


def arguments_of(tmp_path, kind, **changes):
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS * 2])
    text = tiny_config(kind).get_text_config(decoder=True)
    changes |= (
        {"num_key_value_heads": 2} if getattr(text, "num_key_value_heads", 0) == 1 and kind != "deepseek_v4" else {}
    )
    return {"model": save_tiny(tmp_path / kind, kind, **changes), "data": data, "context": 64, "val_share": 0}


def trained(arguments, **settings):
    trainer = make_trainer(make_task(**arguments), **RUN | settings)
    trainer.fit()
    return trainer.weights()


def factors_with_a_plan(kind):
    text = tiny_config(kind).get_text_config(decoder=True)
    splits_layers = any(style.startswith("colwise") for style in (text.base_model_tp_plan or {}).values())
    return ["tp=2"] * splits_layers + ["pp=2"] * bool(text.base_model_pp_plan)


@pytest.mark.parametrize(
    "lora", [pytest.param(None, marks=pytest.mark.lengthy), {"rank": 2, "dropout": 0.1}], ids=["whole", "lora"]
)
@pytest.mark.parametrize("kind", cases(TODAYS))
def test_every_layout_gives_the_single_process_weights(tmp_path, kind, lora):
    arguments, layouts = arguments_of(tmp_path, kind) | {"lora": lora}, ["fsdp=2", *factors_with_a_plan(kind)]
    recomputing = {"activation_checkpointing": 0.5}
    results = on_ranks(2, lambda: [trained(arguments, layout=layout, parallel=recomputing) for layout in layouts])[0]
    expected = trained(arguments)
    for weights in results:  # they compute their norms in float32
        assert_weights(weights, expected, 1e-6)


@pytest.mark.parametrize("kind", cases(TODAYS))
def test_lora_in_bf16_on_fsdp_is_exported(tmp_path, kind):
    arguments = arguments_of(tmp_path, kind) | {"lora": {"rank": 2}}
    arguments["val_data"], recipe = arguments["data"], {"precision": "bf16", "optimizer": {"lr": 0.01}}
    del arguments["val_share"]

    def run():
        trainer = make_trainer(make_task(**arguments), layout="fsdp=2", **RUN | recipe)
        before = trainer.evaluate()["val/loss"]
        trainer.fit()
        return before, trainer.evaluate()["val/loss"], trainer.weights()

    before, after, weights = on_ranks(2, run)[0]
    export_folder(arguments, weights, out := tmp_path / "out")
    model = type(make_task(**arguments).model()).from_pretrained(out, use_kernels=False)
    exported = own_loss(model, AutoTokenizer.from_pretrained(out), TEXTS).item()
    assert after < before - 0.1
    assert exported == pytest.approx(after, abs=0.05)


@pytest.mark.parametrize("kind", cases([kind for kind in KINDS if kind not in TODAYS]))
def test_any_other_plan_gives_the_single_process_weights_or_is_refused(tmp_path, kind):
    def run(layout):
        try:
            return trained(arguments, layout=layout, duration="1 steps")
        except InputError as error:
            assert error.setting == "layout" or "is no causal language model" in str(error), error
            return None

    if layouts := factors_with_a_plan(kind):
        arguments = arguments_of(tmp_path, kind)
        results, expected = on_ranks(2, lambda: [*map(run, layouts)])[0], run("single")
        for weights in filter(None, results):
            assert_weights(weights, expected, 1e-6)


@pytest.mark.parametrize("kind", [pytest.param("lfm2", marks=pytest.mark.slow), *cases(["gpt_oss", "gemma4_text"])])
def test_compiled_blocks_need_no_new_graph_for_other_documents(tmp_path, kind):
    def compiled(steps):
        with counting_graphs() as graphs:
            settings = {"compile": True, "parallel": {"activation_checkpointing": 0.5}}
            return trained(arguments, precision="fp32", duration=f"{steps} steps", **settings), graphs

    arguments = arguments_of(tmp_path, kind)
    (_, first), (weights, later) = compiled(1), compiled(4)
    assert len(later) == len(first) > 0
    assert_weights(weights, trained(arguments, precision="fp32", duration="4 steps"), 1e-5)
