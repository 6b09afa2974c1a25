"""The manual says what is true."""

import importlib
import re
import runpy
from dataclasses import replace

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn

import samerun
from samerun.cli.app import app
from samerun.config import FileConfig
from samerun.config.layout import ParallelDims
from samerun.config.messages import settings
from tests import toys
from tests.commands import ROOT
from tests.docs.blocks import PAGES, TAKEN, blocks
from tests.runs import make_trainer, on_layout

NOT_RUN = {
    "torchrun --nnodes": "It needs a cluster.",
    "srun ": "It needs a cluster.",
    "sbatch ": "It needs a cluster.",
    "make test-gpu": "It needs a GPU.",
    "make benchmark-gpu": "It needs a GPU.",
    "make demo": "It runs these tests.",
    "-m benchmarks.": "It measures, for minutes, and needs the machine to itself.",
    "python benchmarks/": "It measures, for minutes, and needs the machine to itself.",
}


def test_settings_page_is_the_schema():
    script = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    page = script["PAGE"].read_text()
    assert page == script["render"](), "run python docs/make_settings.py"
    keys = [key for key, _ in settings(FileConfig)]
    assert not [key for key in keys if f"`{key}" not in page.replace("[]", "")]


def test_commands_page_has_every_command():
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert set(re.findall(r"^\| `samerun (\w+)", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)) == names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_are_sound(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for text in blocks(page, "yaml"):
        FileConfig(**{"task": "x", "duration": "1 step", "batch": {"size": 64}} | YAML(typ="safe").load(text))


def test_a_test_runs_every_block_that_one_can():
    for module in ("test_guides", "test_python", "test_shell"):
        importlib.import_module(f"tests.docs.{module}")
    left = [block for page in PAGES for block in blocks(page, "sh|python") if (page, block) not in TAKEN]
    assert not [block for block in left if not any(mark in block for mark in NOT_RUN)]


CELLS = {
    "Groups, freezing, schedules, EMA, hooks": {
        "optimizer": {"layer_decay": 0.5, "freeze": ["1.0.*"]},
        "schedule": {"name": "cosine"},
        "ema": {},
    },
    **{f"`clip.mode: {mode}`": {"clip": {"mode": mode, "value": 0.1}} for mode in ("norm", "value", "agc")},
    "`Task.clip`": {},
    **{f"`precision: {name}`": {"precision": name} for name in ("bf16", "fp16", "fp64")},
    **{f"`parallel.{key}`": {"parallel": {key: True}} for key in ("activation_checkpointing", "sync_batchnorm")},
    # It scales each gradient to one size, even that of a bias before a BatchNorm, which is all rounding.
    "Optimizers that look at a whole tensor": {"optimizer": {"name": "novograd", "freeze": ["[12].2.bias"]}},
    "Optimizers that look at all tensors": {"optimizer": {"name": "kron"}},
    "`Task.phases`": {},
    "`Task.batch_loss`": {},
    "`teachers`, `buffers: averaged`": {
        "teachers": [{"student": "1.3", "teacher": "1.4", "decay": 0.5}],
        "buffers": "averaged",
    },
    "`exact`": {"exact": True},
    "`randomness: sample`, `batch.micro: auto`": {"batch": {"size": 16, "micro": "auto"}},
    "`inference()`": {},
}


REFUSALS = {
    "`Task.clip`": "Task.clip",
    "`precision: fp64`": "fp64",
    "Optimizers that look at all tensors": "kron looks at",
    "`Task.phases`": "Task.phases",
    "`Task.batch_loss`": "Task.batch_loss",
    "`exact`": "exact",
    "`inference()`": "inference",
}
"""What the message of a "no" must name, beside the layout."""


@pytest.mark.parametrize("factor", ["single", "ddp", "zero", "fsdp", "tp", "pp", "deepspeed"])
@pytest.mark.slow
def test_table_of_features_by_layout(factor):
    section = (ROOT / "docs/layouts.md").read_text().partition("## Features")[2].partition("\n## ")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|"))
    claimed = {row[0]: row[header.index(factor)] for row in rows}
    layout = factor if factor == "single" else f"{factor}=2"
    assert claimed.keys() == CELLS.keys()

    found = on_layout(layout, lambda: {feature: outcome_of(feature, layout) for feature in CELLS})[0]
    for feature, outcome in found.items():
        assert ("no" if isinstance(outcome, str) else "yes") == claimed[feature], (feature, outcome)
        if isinstance(outcome, str):
            assert REFUSALS[feature] in outcome
            assert factor in outcome.lower()
        else:
            assert_changed_alike(outcome, feature)


def with_teacher():
    model = toys.splittable_task().model()
    model[1].append(nn.BatchNorm1d(6))
    return model


def error(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def with_dropout():
    model = toys.splittable_task().model()
    for block in model[1:3]:
        block[3] = nn.Dropout(0.2)
    return model


FIELDS = {
    "`randomness: sample`, `batch.micro: auto`": {"model": with_dropout},
    "`Task.clip`": {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1)},
    "`Task.phases`": {
        "criterion": None,
        "phases": {"first": samerun.Phase(error, ["[01].*"]), "second": samerun.Phase(error, ["[123].*"])},
    },
    "`Task.batch_loss`": {
        "criterion": None,
        "embed": lambda model, batch: model(batch[0]),
        "batch_loss": lambda model, rows: (rows @ rows.T).logsumexp(1).mean(),
    },
    "`teachers`, `buffers: averaged`": {"model": with_teacher},
}


def outcome_of(feature, layout):
    """How far two steps move each tensor, or the message with which they are refused."""
    settings = {"layout": layout, "duration": "2 steps", "batch": {"size": 16, "micro": 8}, "precision": "fp32"}
    settings |= CELLS[feature] | {"optimizer": {"name": "sgd", "lr": 0.1} | CELLS[feature].get("optimizer", {})}
    if feature == "`parallel.sync_batchnorm`":  # each BatchNorm sees all 16 samples, however many ranks read them
        settings["batch"] = {"size": 16, "micro": 16 // ParallelDims.parse(layout).data_ranks}
        settings["parallel"] = settings["parallel"] | {"pipeline_schedule": "gpipe"}
    try:
        trainer = make_trainer(replace(toys.splittable_task(), **FIELDS.get(feature, {})), **settings)
        before = trainer.weights()
        trainer.fit()
        if feature == "`inference()`":
            plain = toys.splittable_task().model().eval()
            plain.load_state_dict(trainer.weights())
            with trainer.inference() as model:
                torch.testing.assert_close(model(torch.ones(1, 5)), plain(torch.ones(1, 5)))
    except samerun.InputError as error:
        return str(error)
    after = trainer.weights(ema=bool(trainer.config.ema))
    return {name: after[name] - before[name] for name in after if name.endswith(("weight", "bias"))}


def assert_changed_alike(changes, feature):
    actual, expected = (
        torch.cat([outcome[name].flatten() for name in sorted(outcome)])
        for outcome in (changes, outcome_of(feature, "single"))
    )
    tolerance = {"`precision: bf16`": 0.03, "`precision: fp16`": 0.004}.get(feature, 1e-4)
    assert (actual - expected).norm() < tolerance * expected.norm(), feature
