"""The manual says what is true."""

import importlib
import re
import runpy
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from ruamel.yaml import YAML
from timm.optim import create_optimizer_v2
from timm.utils import dispatch_clip_grad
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
    assert (
        set(re.findall(r"^\| `samerun (\w+)", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE)) == names
    )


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


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())}
    assert not set(PAGES) - linked - {ROOT / "README.md"}


def test_a_test_runs_every_block_that_one_can():
    for module in ("test_guides", "test_python", "test_shell"):
        importlib.import_module(f"tests.docs.{module}")
    left = [block for page in PAGES for block in blocks(page, "sh|python") if (page, block) not in TAKEN]
    assert not [block for block in left if not any(mark in block for mark in NOT_RUN)]


CELLS = {
    "Groups, freezing, schedules, EMA, hooks": {
        "optimizer": {"layer_decay": 0.5, "freeze": ["1.0.*"]},
        "schedule": {"name": "cosine", "end": 0.2},
        "ema": {"decay": 0.5},
    },
    **{f"`clip.mode: {mode}`": {"clip": {"mode": mode, "value": 0.1}} for mode in ("norm", "value", "agc")},
    "`Task.clip`": {},
    **{f"`precision: {name}`": {"precision": name} for name in ("bf16", "fp16", "fp64")},
    **{f"`parallel.{key}`": {"parallel": {key: True}} for key in ("activation_checkpointing", "sync_batchnorm")},
    # It scales each gradient to one size, even that of a bias before a BatchNorm, which is all rounding.
    "Optimizers that look at a whole tensor": {"optimizer": {"name": "novograd", "freeze": ["[12].2.bias"]}},
    "Optimizers that look at all tensors": {},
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
    "`precision: fp64`": "fp64",
    "`Task.phases`": "Task.phases",
    "`Task.batch_loss`": "Task.batch_loss",
    "`exact`": "exact",
    "`inference()`": "inference",
}
"""What the message of a "no" must name, beside the layout."""


@pytest.mark.parametrize(
    "factor",
    [
        *("single", "fsdp", "pp", "deepspeed"),
        # CI has the features on these in tests/parallel/test_features.py.
        *(pytest.param(factor, marks=pytest.mark.lengthy) for factor in ("ddp", "zero", "tp")),
    ],
)
@pytest.mark.slow
def test_table_of_features_by_layout(factor):
    claimed = table_of_features(factor)
    layout = factor if factor == "single" else f"{factor}=2"
    assert claimed.keys() == CELLS.keys(), "the page has a row that no test runs"

    for feature in CELLS:
        for recipe in recipes(feature, factor):
            outcome = on_layout(layout, partial(outcome_of, feature, layout, *recipe))[0]
            assert ("no" if isinstance(outcome, str) else "yes") == claimed[feature], (feature, outcome)
            if isinstance(outcome, str):
                assert REFUSALS[feature] in outcome
                assert factor in outcome.lower()
                break
            assert_is_the_plain_loop(outcome, feature, *recipe)


def table_of_features(factor):
    """Its column for this factor. The page leaves out what works everywhere.

    tests/parallel/test_features.py runs those of cp and ep.
    """
    section = (ROOT / "docs/guides/layouts.md").read_text().partition("## Features")[2].partition("\n## ")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|"))
    return dict.fromkeys(CELLS, "yes") | {row[0]: row[header.index(factor)] for row in rows}


def recipes(feature, factor):
    """Precisions and optimizers. Adam hides a gradient that is off by a factor, and SGD has no state to get wrong."""
    precision = CELLS[feature].get("precision", "fp32" if factor == "deepspeed" else "fp64")
    kinds = ["sgd", "adamw"] if precision == "fp64" and not feature.startswith("Optimizers") else ["sgd"]
    return [(precision, kind) for kind in kinds]


class Normalised(torch.optim.Optimizer):
    """SGD whose whole step, over all tensors, has the length lr."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.1, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure=None):
        pairs = [(p, group["lr"]) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm([parameter.grad for parameter, _ in pairs])
        for parameter, lr in pairs:
            parameter -= lr * parameter.grad / norm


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


def similarity(model, rows):
    return (rows @ rows.T).logsumexp(1).mean()


FIELDS = {
    "Optimizers that look at all tensors": {"optimizer": Normalised},
    "`randomness: sample`, `batch.micro: auto`": {"model": with_dropout},
    "`Task.clip`": {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1)},
    "`Task.phases`": {
        "criterion": None,
        "phases": {"first": samerun.Phase(error, ["[01].*"]), "second": samerun.Phase(error, ["[123].*"])},
    },
    "`Task.batch_loss`": {
        "criterion": None,
        "embed": lambda model, batch: model(batch[0]),
        "batch_loss": similarity,
    },
    "`teachers`, `buffers: averaged`": {"model": with_teacher},
}


# With a small eps, Adam would blow up the gradient of a bias before a BatchNorm, which is all rounding.
OPTIMIZERS = {"sgd": {"name": "sgd", "lr": 0.1, "momentum": 0}, "adamw": {"name": "adamw", "lr": 0.1, "eps": 1e-2}}


def task_of(feature):
    return replace(toys.splittable_task(), **FIELDS.get(feature, {}))


def outcome_of(feature, layout, precision, kind):
    """The weights after two steps, or the message with which they are refused."""
    settings = {"layout": layout, "duration": "2 steps", "batch": {"size": 16, "micro": 8}, "data": {"shuffle": False}}
    optimizer = {"lr": 0.1} if feature.startswith("Optimizers") else OPTIMIZERS[kind]
    settings |= CELLS[feature] | {"precision": precision, "optimizer": optimizer | CELLS[feature].get("optimizer", {})}
    if feature == "`parallel.sync_batchnorm`":  # each BatchNorm sees all 16 samples, however many ranks read them
        settings["batch"] = {"size": 16, "micro": 16 // ParallelDims.parse(layout).data_ranks}
        settings["parallel"] = settings["parallel"] | {"pipeline_schedule": "gpipe"}
    try:
        trainer = make_trainer(task_of(feature), **settings)
        trainer.fit()
        if feature == "`inference()`":
            weights = trainer.weights()
            plain, inputs = task_of(feature).model().to(weights["0.bias"]), torch.ones(1, 5).to(weights["0.bias"])
            plain.load_state_dict(weights)
            with trainer.inference() as model:
                torch.testing.assert_close(model(inputs), plain.eval()(inputs))
    except samerun.InputError as error:
        return str(error)
    return trainer.weights(ema=bool(trainer.config.ema))


def dropout_masks(feature):
    """The one thing that the plain loop takes from samerun: what one process drops, by step and block."""
    masks = {}

    def model():
        for number in range(len(built := task_of(feature).model()))[1:3]:
            built[number][3].register_forward_hook(
                lambda _module, _args, output, n=number: masks.update({(samerun.current().step, n): output != 0})
            )
        return built

    task = replace(task_of(feature), model=model, val_data=None)
    make_trainer(task, duration="2 steps", batch={"size": 16}, randomness="sample", data={"shuffle": False}).fit()
    assert all(mask.shape == (16, 6) and not mask.all() for mask in masks.values())
    return masks


def plain_optimizer(feature, kind, parameters):
    if feature == "Optimizers that look at all tensors":
        return Normalised(parameters.values())
    if feature == "Optimizers that look at a whole tensor":
        return create_optimizer_v2(
            [p for name, p in parameters.items() if not name.endswith(".2.bias")], "novograd", 0.1
        )
    decay = CELLS[feature].get("optimizer", {}).get("layer_decay", 1)
    groups = [{"params": [p], "lr": 0.1 * decay ** (3 - int(name[0]))} for name, p in parameters.items()]
    return torch.optim.SGD(groups) if kind == "sgd" else torch.optim.AdamW(groups, eps=1e-2, weight_decay=0)


@cache
def plain_loop(feature, precision, kind):
    """What the feature means, in PyTorch and timm alone. Gives the parameters before and after the two steps."""
    task, settings = task_of(feature), CELLS[feature]
    masks = dropout_masks(feature) if "randomness" in feature else {}
    model = toys.seeded(task.model).to(torch.float64 if precision == "fp64" else torch.float32)
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    average, half = dict(start), {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    frozen = "1.0." if "ema" in settings else "1.4."  # or the teacher, if there is one
    trained = {name: parameter for name, parameter in model.named_parameters() if not name.startswith(frozen)}
    phases = [{n: p for n, p in trained.items() if n[0] in own} for own in (["01", "123"] if task.phases else ["0123"])]
    optimizers = [plain_optimizer(feature, kind, parameters) for parameters in phases]
    micro = 16 if masks or "sync_batchnorm" in feature else 8

    for step, (inputs, targets) in enumerate(toys.whole_batches(task.train_data, 16, 2), 1):
        for number in (1, 2) if masks else ():
            model[number][3].forward = partial(torch.mul, masks[step, number].to(start["0.bias"]) / 0.8)
        for optimizer in optimizers:
            model.zero_grad()
            with torch.autocast("cpu", half, enabled=bool(half), cache_enabled=False):
                logits = torch.cat([model(part) for part in inputs.to(start["0.bias"]).split(micro)])
                loss = similarity(model, logits) if task.batch_loss else nn.functional.cross_entropy(logits, targets)
            scale = 2**16 if precision == "fp16" else 1
            (loss * scale).backward()
            for parameter in model.parameters():
                parameter.grad /= scale
            if task.clip or "clip" in settings:
                mode = settings.get("clip", {}).get("mode", "norm")
                dispatch_clip_grad(list(model.parameters())[: -2 if mode == "agc" else None], 0.1, mode)  # not the head
            optimizer.step()
            for group in optimizer.param_groups if "schedule" in settings else ():
                group["lr"] *= 0.2
        if "teachers" in settings:
            for teacher, student in zip(model[1][4].parameters(), model[1][3].parameters(), strict=True):
                teacher.data.lerp_(student.data, 0.5)
        average = {name: (average[name] + parameter.detach()) / 2 for name, parameter in model.named_parameters()}
    return start, average if "ema" in settings else {name: p.detach() for name, p in model.named_parameters()}


def assert_is_the_plain_loop(weights, feature, precision, kind):
    start, end = plain_loop(feature, precision, kind)
    actual, expected = (
        torch.cat([(after[name] - start[name]).flatten() for name in start]) for after in (weights, end)
    )
    tolerance = {"fp64": 1e-11, "fp32": 1e-4, "bf16": 0.03, "fp16": 0.004}[precision]
    assert (actual - expected).norm() < tolerance * expected.norm(), (feature, precision, kind)
