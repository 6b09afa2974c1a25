"""`verify` passes on cp, ep and their mixes, and still finds what goes wrong on them."""

import json
from dataclasses import replace
from functools import partial

import pytest

from samerun.parallel import ep
from samerun.tasks.language_model import make_task
from tests.commands import Command
from tests.parallel.language_models import MIXTURE, TWO_LAYERS, arguments_of
from tests.tasks.test_hugging_face import sentences, write_records
from tests.verify.test_verify import Outcome

MODELS = {
    "gpt": {"dropout": 0.1},
    "dense": {"kind": "llama", "changes": TWO_LAYERS},
    "moe": {"kind": "qwen3_moe", "changes": MIXTURE},
}


def verify(folder, model, layouts, prepare=None, **settings):
    data = write_records(folder / "sentences.jsonl", [{"text": text} for text in sentences(80)])
    arguments = arguments_of(folder, **MODELS[model]) | {"data": data, "val_share": 0.1}
    config = {"task": "language-model", "task_args": arguments, "duration": "100 steps"}
    config |= {"batch": {"size": 4, "micro": 1}, "optimizer": {"lr": 0.003}} | settings
    (folder / "run.json").write_text(json.dumps(config, default=str))
    options = "--steps=2", *(f"--layout={layout}" for layout in layouts)
    with Command("verify", folder / "run.json", *options, environ={"PYTHONHASHSEED": "0"}, prepare=prepare) as command:
        return Outcome(command.finish(), command.stdout, command.stderr)


MIXES = [
    ("gpt", "cp=2 ddp=2,cp=2 fsdp=2,cp=2"),
    ("gpt", "tp=2,cp=2 cp=2,pp=2"),
    ("dense", "cp=2 fsdp=2,cp=2"),
    ("dense", "tp=2,cp=2 cp=2,pp=2"),
    ("moe", "cp=2 ddp=2,ep=2 fsdp=2,ep=2"),
    ("moe", "fsdp=2,cp=2,ep=2 ddp=2,fsdp=2,ep=2"),
    ("moe", "fsdp=2,tp=2,ep=2 ddp=2,ep=2,pp=2"),
]


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize(("model", "layouts"), MIXES)
@pytest.mark.lengthy
def test_language_model_passes(model, layouts, precision, tmp_path):
    outcome = verify(tmp_path, model, layouts.split(), precision=precision)
    assert outcome.code == 0
    assert f"of 100, in {precision}." in outcome.text
    for layout in layouts.split():
        assert outcome.verdicts(layout, table=0) == outcome.verdicts(layout, table=1) == ["ok"] * 5


def double_experts_gradients(precision):
    """Only in that precision, so that in bf16 the fault must show through its tolerance."""
    local = ep._local

    def with_doubled_gradient(stack):
        own = local(stack)
        return 2 * own - own.detach() if (own.element_size() == 8) == (precision == "fp64") else own

    ep._local = with_doubled_gradient


@pytest.mark.parametrize("precision", ["fp64", pytest.param("bf16", marks=pytest.mark.lengthy)])
@pytest.mark.slow
def test_experts_gradients_that_are_too_large_by_ep_are_found(precision, tmp_path):
    outcome = verify(tmp_path, "moe", ["ddp=2,ep=2"], partial(double_experts_gradients, precision), precision=precision)
    assert outcome.code == 1
    assert f"ddp=2,ep=2 does not give the single-process run in {precision}." in outcome.text
    assert "at step 1, the gradient of model.layers.0.mlp.experts.gate_up_proj is off by 100%" in outcome.text
    if precision == "fp64":
        assert "2 times that of one process" in outcome.text
        assert "Under ep" in outcome.text and "Under cp" not in outcome.text


def centred(**arguments):
    """A hook of the user's mixes the tokens of a row."""
    task = make_task(**arguments)

    def model():
        built = task.model()
        built.blocks[0].mlp.register_forward_hook(lambda _, __, output: output - output.mean(1, keepdim=True))
        return built

    return replace(task, model=model)


@pytest.mark.lengthy
def test_code_that_mixes_a_rows_tokens_is_found_under_cp(tmp_path):
    outcome = verify(tmp_path, "gpt", ["cp=2"], task=f"{__file__}:centred", precision="fp64")
    assert outcome.code == 1
    assert "Under cp, a layer or a hook on one sees only a part of each row" in outcome.text


@pytest.mark.lengthy
def test_ep_without_experts_is_refused(tmp_path):
    outcome = verify(tmp_path, "gpt", ["ddp=2,ep=2"])
    assert outcome.code == 2
    assert "GPT has no experts" in outcome.err and "Traceback" not in outcome.err
