"""Every causal type of the installed Transformers, tiny. Its own forward on one record at a time is the oracle."""

import random

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from samerun import InputError
from samerun.tasks.language_model import make_task
from tests.tasks.test_hugging_face import IN_FLOAT64, WORDS, OnlyFloat64, own_loss, task_loss, write_records
from tests.tasks.tiny_models import KINDS, can_be_tiny, save_tiny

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
    return {name: weight.grad if weight.grad is not None else 0 * weight for name, weight in model.named_parameters() if name in names}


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
    assert len(task.train_data) <= 3
    assert_own_loss_and_gradients(task, folder)
