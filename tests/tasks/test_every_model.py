"""Every causal type of the installed Transformers, tiny. Its own forward on one record at a time is the oracle."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import samerun
from samerun import InputError
from samerun.hf.probing import probe
from samerun.tasks.language_model import make_task
from tests.runs import assert_weights, train
from tests.tasks.test_hugging_face import IN_FLOAT64, WORDS, OnlyFloat64, own_loss, task_loss, write_records
from tests.tasks.tiny_models import KINDS, can_be_tiny, save_tiny, tiny_config

# One for each kind of architecture. CI runs these.
SOME = {
    "qwen3": "grouped heads",
    "gpt2": "learned positions, and attention dropout",
    "gemma2": "capped scores and logits",
    "granite": "scaled logits",
    "gemma4": "a vision tower, windows, shared keys, and an embedding for each layer",
    "gpt_oss": "attention sinks",
    "llama4_text": "chunked attention that numbers the row's tokens",
    "deepseek_v3": "latent attention",
    "glm_moe_dsa": "sparse attention, whose choice later layers share",
    "deepseek_v4": "compressed attention",
    "qwen3_5_moe_text": "linear attention",
    "nemotron_h": "a Mamba-2 hybrid",
    "mamba": "no attention",
    "lfm2": "convolutions",
    "gpt_neo": "attention that does not use the interface",
    "roberta": "positions of its own",
    "bloom": "cannot pack",
    "xlnet": "looks ahead",
}
REFUSALS = "no causal language model", "neither the cross-entropy nor a router loss"
_generator = random.Random(0)
# Some are longer than the windows.
TEXTS = [" ".join(_generator.choices(WORDS, k=length)) for length in (2, 19, 5, 23, 1, 8, 3)]


def cases(kinds):
    marks = {kind: pytest.mark.slow if kind in SOME else pytest.mark.lengthy for kind in kinds}
    return [pytest.param(kind, marks=marks[kind]) for kind in kinds if kind in KINDS]


def task_of(tmp_path, kind, changes=None, **arguments):
    folder = save_tiny(tmp_path / kind, kind, **{"vocabulary": 2100} | (changes or {}))
    data = write_records(tmp_path / "data.jsonl", [{"text": text} for text in TEXTS])
    return make_task(model=folder, data=data, val_share=0, **{"context": 64} | arguments), folder


def in_float64(model):
    model.set_experts_implementation("eager")
    return model.double().eval()


def gradients(model, names):
    return {
        name: weight.grad if weight.grad is not None else 0 * weight
        for name, weight in model.named_parameters()
        if name in names
    }


def assert_own_loss_and_gradients(task, folder):
    model = in_float64(task.model())
    oracle = type(model).from_pretrained(folder, use_kernels=False, **IN_FLOAT64).double()
    with OnlyFloat64():
        expected, loss = own_loss(oracle, AutoTokenizer.from_pretrained(folder), TEXTS), task_loss(task, model)
        torch.autograd.backward([expected, loss])
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert_close(loss, expected, atol=1e-10, rtol=0)
    assert_close(gradients(model, trained), gradients(oracle, trained), atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("kind", cases([kind for kind in KINDS if can_be_tiny(kind)]))
def test_a_model_gives_its_own_loss_and_gradients_or_is_refused(tmp_path, kind):
    try:
        task, folder = task_of(tmp_path, kind)
    except InputError as error:
        assert any(reason in str(error) for reason in REFUSALS), error
        return
    assert kind != "xlnet"
    assert len(task.train_data) <= 3
    assert_own_loss_and_gradients(task, folder)
    if kind in SOME:
        assert task.model().samerun_summary.startswith("one document" if kind == "bloom" else "packed")
        assert task.model().samerun_summary.endswith("chunked loss")


@pytest.mark.lengthy
@pytest.mark.timeout(1200)
def test_nine_in_ten_types_take_packed_rows_in_one_forward():
    def packs(kind):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(tiny_config(kind))
        try:
            return probe(model, kind).packing is not None
        except InputError:
            return False

    kinds = [kind for kind in KINDS if can_be_tiny(kind)]
    assert len(others := [kind for kind in kinds if not packs(kind)]) <= 0.1 * len(kinds), others


@pytest.mark.parametrize("kind", ["lfm2", "gpt_oss", "bloom"])
def test_rows_that_are_not_packed_give_the_models_own_loss_and_gradients(tmp_path, kind):
    assert_own_loss_and_gradients(*task_of(tmp_path, kind, packing=False))


@pytest.mark.parametrize("packing", [True, False])
def test_a_long_document_does_not_change_the_rotary_frequencies_of_its_neighbours(tmp_path, packing):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    changes = {
        "rope_parameters": rope | {"original_max_position_embeddings": 16},
        "original_max_position_embeddings": 16,
    }
    task, folder = task_of(tmp_path, "phi3", changes, packing=packing)
    assert_own_loss_and_gradients(task, folder)
    assert "one document at a time" in task.model().samerun_summary


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(
    "kind",
    cases(
        [
            "gpt_oss",
            "qwen3_5_moe_text",
            "deepseek_v3",
            "deepseek_v4",
            "jamba",
            "jetmoe",
            "dbrx",
            "llama4_text",
            "granitemoehybrid",
            "glm4_moe",
            "nemotron_h",
            "minimax",
            "ernie4_5_moe",
        ]
    ),
)
def test_the_router_loss_is_transformers_own(tmp_path, kind, packing):
    task, folder = task_of(tmp_path, kind, {"output_router_logits": True}, packing=packing)
    model, tokenizer = task.model().eval(), AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor([*tokenizer(text)["input_ids"], tokenizer.eos_token_id]) for text in TEXTS]
    tokens, targets = (
        pad_sequence([row[part] for row in rows], True, pad) for part, pad in [(slice(-1), 0), (slice(1, None), -100)]
    )
    oracle = type(model).from_pretrained(folder, use_kernels=False)
    expected = oracle(
        tokens, attention_mask=(targets != -100).long(), labels=targets, shift_labels=targets, use_cache=False
    )
    terms = task.loss(model, next(iter(DataLoader(task.train_data, len(TEXTS), collate_fn=task.collate))))
    loss = terms["loss"] if isinstance(terms, dict) else terms
    assert_close(loss.total / loss.count, expected.loss)
    if getattr(expected, "aux_loss", None) is not None:
        assert_close(terms["router_loss"].total / loss.count, expected.aux_loss)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("bamba", {"z_loss_coefficient": 1e-4}, "such as a z-loss"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "depend on later tokens"),
    ],
)
def test_a_setting_that_changes_the_models_loss_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=message):
        task_of(tmp_path, kind, changes)


def test_a_router_loss_that_transformers_does_not_have_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no router loss"):
        task_of(tmp_path, "nemotron_h", {"output_router_logits": False}, model_config={"output_router_logits": True})


def test_a_model_that_needs_an_image_is_refused(tmp_path):
    AutoConfig.for_model("blip-2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot be called on text alone"):
        make_task(model=tmp_path, context=16)


def test_dropout_in_a_restarted_layer_does_not_depend_on_the_micro_batch_size(tmp_path):
    task, _ = task_of(tmp_path, "lfm2", context=32, lora={"rank": 2, "dropout": 0.5})
    recipe = {"duration": "2 steps", "randomness": "sample", "optimizer": {"name": "sgd", "lr": 0.1}}
    whole, halves = (train(task, batch={"size": 2, "micro": micro}, **recipe) for micro in (2, 1))
    assert_weights(halves.weights, whole.weights, 1e-6)


@pytest.mark.slow
def test_one_document_at_a_time_gives_the_single_process_weights_on_fsdp_and_the_summary_says_so(tmp_path, capfd):
    task, _ = task_of(tmp_path, "bloom", context=32)
    recipe = {"duration": "2 steps", "batch": {"size": 2, "micro": 1}, "optimizer": {"name": "sgd", "lr": 0.1}}
    assert_weights(train(task, "fsdp=2", **recipe).weights, train(task, **recipe).weights, 1e-6)
    samerun.Trainer(task, samerun.Config(**recipe)).fit()
    assert "rows   one document at a time, as" in "".join(capfd.readouterr())
