"""`replay`, and the other commands that read a run, on runs that were made on cp and ep."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from samerun.tasks.language_model import make_task
from tests.commands import output_of
from tests.parallel.language_models import MIXTURE, arguments_of
from tests.replay.test_replay import replayed
from tests.runs import logged
from tests.tasks.test_hugging_face import sentences, write_records

lengthy = pytest.mark.lengthy

BATCH, STEP, LENGTH, MARK = 4, 3, 13, 255
BAD = (STEP - 1) * BATCH + 3
"""The index of the planted row."""
SETTINGS = {"duration": f"{STEP} steps", "batch": {"size": BATCH, "micro": 1}, "optimizer": {"lr": 0.001}}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """With many experts and short rows, so that the ranks use different numbers of them."""
    folder = tmp_path_factory.mktemp("model")
    data = write_records(folder / "sentences.jsonl", [{"text": text} for text in sentences(40)])
    return arguments_of(folder, "qwen3_moe", MIXTURE | {"num_local_experts": 16}, data=data, context=LENGTH)


def loud(output, is_marked):
    return output + 1e3 * is_marked * (output - output.detach())


def infinite(output, is_marked):
    return output * torch.ones_like(output).masked_fill(is_marked, math.inf)


def steep(output, is_marked):
    """Finite, but its gradient is not."""
    return output + 0 * ((1 + output.square()) * ~is_marked).sqrt()


def planted(arguments, alter, module, place):
    """One module's output is altered at one token of one row, which only one rank has."""
    task = make_task(**arguments)
    rows = [task.train_data[index] for index in range(STEP * BATCH)]
    rows[BAD] = {key: values.clone() for key, values in rows[BAD].items()}
    rows[BAD]["tokens"][place] = MARK

    def build():
        model, seen = task.model(), []
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] == MARK))
        model.get_submodule(module).register_forward_hook(
            lambda _, __, output: alter(output, seen[-1].view(*output.shape[:-1], 1))
        )
        return model

    return replace(task, model=build, train_data=rows)


def assert_same_norms(account, expected):
    """Transformers computes its norms and routers in float32."""
    for key, names in ("samples", ["index", "loss", "grad_norm"]), ("parameters", ["grad_norm", "update_norm"]):
        for own, other in zip(account[key], expected[key], strict=True):
            assert [own[name] for name in names] == pytest.approx([other[name] for name in names], rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "other"),
    [
        ("cp=2", "fsdp=2,ep=2"),
        pytest.param("fsdp=2,ep=2", "cp=2", marks=lengthy),
        *(pytest.param(layout, "single", marks=lengthy) for layout in ("ddp=2,ep=2", "fsdp=2,cp=2,ep=2", "cp=2,pp=2")),
    ],
)
@pytest.mark.slow
def test_the_row_behind_a_spike_is_found_on_its_own_layout_and_on_another(layout, other, arguments, tmp_path):
    task = planted(arguments, loud, "model.layers.0.post_attention_layernorm", 1)
    own, moved = (replayed(task, tmp_path / "run", STEP, one, **SETTINGS) for one in (layout, other))
    assert (own["reproduced"], own["same_bits"], own["suspects"]) == (True, True, [BAD])
    assert (moved["reproduced"], moved["suspects"]) == (True, [BAD])
    expected = replayed(task, tmp_path / "single", STEP, **SETTINGS)
    assert_same_norms(own, expected)
    assert_same_norms(moved, expected)


@pytest.mark.parametrize(
    ("alter", "module", "place"),
    [
        pytest.param(infinite, "model.layers.1.self_attn.v_proj", 1, marks=lengthy),
        pytest.param(infinite, "model.layers.1.post_attention_layernorm", 1, marks=lengthy),
        pytest.param(infinite, "model.layers.1.mlp.experts", LENGTH - 3, marks=lengthy),
        (steep, "model.layers.0.self_attn.o_proj", LENGTH - 3),
        pytest.param(steep, "model.layers.1.input_layernorm", LENGTH - 3, marks=lengthy),
    ],
)
@pytest.mark.parametrize("layout", ["cp=2", "fsdp=2,ep=2"])
@pytest.mark.slow
def test_a_value_that_is_not_finite_is_traced_to_its_module(layout, alter, module, place, arguments, tmp_path):
    """It reaches the other rank in the next attention or experts."""
    account = replayed(planted(arguments, alter, module, place), tmp_path, STEP, layout, **SETTINGS)
    assert (account["reproduced"], account["first_non_finite"], account["suspects"]) == (True, module, [BAD])


@pytest.mark.parametrize("layout", ["cp=2", "fsdp=2,ep=2"])
@lengthy
def test_the_commands_read_such_a_run(layout, arguments, tmp_path):
    config = {"task": "language-model", "task_args": arguments | {"val_share": 0.2}, "log": {"every": "1 step"}}
    (path := tmp_path / "run.json").write_text(json.dumps(config | SETTINGS | {"precision": "fp32"}, default=str))
    run, single = tmp_path / "run", tmp_path / "single"
    output_of("train", path, f"run_dir={run}", "--layout", layout)
    output_of("train", path, f"run_dir={single}")

    assert "is reproduced to the bit" in output_of("replay", run, "--step", STEP, "--layout", layout)
    assert "is reproduced" in output_of("replay", run, "--step", STEP, "--layout", "single")

    difference = output_of("diff", run, single)
    assert f'What changes only the rounding:\n  layout: "{layout}" against "single"' in difference
    assert "differ by no more than rounding" in difference or "have the same bits" in difference

    for own in layout, "single":
        printed = output_of("eval", run, "--layout", own)
        metrics, _ = json.JSONDecoder().raw_decode(printed[printed.index("{") :])
        assert metrics["val/loss"] == pytest.approx(logged(single)[-1]["val/loss"], rel=1e-5)

    for folder in run, single:
        output_of("export", folder, folder / "exported")
    AutoModelForCausalLM.from_pretrained(run / "exported")
    exported, expected = (load_file(folder / "exported/model.safetensors") for folder in (run, single))
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)

    output_of("report", run, single, "-o", page := tmp_path / "report.html")
    for title in "Tokens of the busiest expert", "Tokens of the busiest rank":
        assert (f"<figcaption>{title}" in page.read_text()) == ("ep" in layout)
