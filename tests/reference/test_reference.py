"""The figures of VAR, InternEvo and timm, read from what a run logs or does to its weights."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import samerun
from tests.optim.probes import logged_values
from tests.runs import make_trainer


def cases(file):
    found = json.loads((Path(__file__).parent / f"{file}.json").read_text())["cases"]
    values = [(case["settings"], case["values"]) for case in found]
    return pytest.mark.parametrize(("given", "expected"), values, ids=map(str, range(len(found))))


def close_to(expected):
    return pytest.approx(expected, rel=1e-9, abs=0)


@cases("var_lr_wd_annealing")
def test_var_anneals_lr_and_weight_decay(given, expected):
    values = logged_values(
        duration=f"{given['max_it']} steps",
        optimizer={"lr": given["peak_lr"], "weight_decay": given["wd"]},
        schedule={
            "name": given["sche_type"],
            "warmup": f"{round(given['wp_it'])} steps",
            "start": given["wp0"],
            "end": given["wpe"],
            "weight_decay_end": given["wd_end"],
        },
    )
    assert values["lr"] == close_to(expected["lr"])
    assert values["weight_decay"] == close_to(expected["wd"])


@cases("internevo_beta2")
def test_internevo_raises_beta2(given, expected):
    values = logged_values(
        duration=f"{given['num_updates']} steps",
        optimizer={"betas": [0.9, given["init_beta2"]]},
        schedule={"beta2_power": given["c"]},
    )
    assert values["beta2"] == close_to(expected["beta2"])


@cases("timm_scheduler_per_update")
def test_timm_schedules_on_updates(given, expected):
    values = logged_values(
        duration=f"{given['num_intervals']} intervals",
        interval=f"{given['updates_per_interval']} steps",
        optimizer={"lr": given["lr"]},
        schedule={
            "name": f"timm/{given['sched']}",
            "warmup": f"{given['warmup_intervals']} intervals",
            "start": given["warmup_lr"] / given["lr"],
            "args": given["extra_kwargs"],
        },
    )
    assert values["lr"] == close_to(expected["lr"])


def build(name, kwargs):
    import timm
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(**kwargs) if name == "VisionTransformer" else timm.create_model(name, **kwargs)


def shrink(model):
    """Groups depend on names and numbers of dimensions alone. The two values are 0 and 1."""
    for tensor in model.parameters():
        tensor.data = torch.tensor([0.0, 1.0]).view(2, *[1] * (tensor.ndim - 1))
    return model


def measured_groups(model, **optimizer):
    """With lr 1 and gradients of 1, SGD moves a 0 by lr_scale, and a 1 by lr_scale * (1 + weight decay)."""
    task = samerun.Task(
        model=shrink(model), train_data=[0], loss=lambda model, _: sum(p.sum() for p in model.parameters())
    )
    settings = {"name": "sgd", "momentum": 0, "lr": 1.0} | optimizer
    make_trainer(task, duration="1 step", batch={"size": 1}, optimizer=settings).fit()
    ends = {name: tensor.flatten().tolist() for name, tensor in model.named_parameters()}
    return {
        name: {"lr_scale": -zero, "weight_decay": round((one - 1) / zero - 1, 12)} for name, (zero, one) in ends.items()
    }


@cases("timm_layer_decay_groups")
def test_timm_decays_the_lr_by_layer(given, expected):
    model = build(**given["model"])
    groups = measured_groups(model, layer_decay=given["layer_decay"], weight_decay=given["weight_decay"])
    assert groups == {name: close_to(values) for name, values in expected.items()}


@cases("var_filter_params")
def test_var_spares_parameters_the_weight_decay(given, expected):
    model = nn.ModuleDict({"inner": build(**given["model"])})  # this one has no no_weight_decay()
    names = [name for name, _ in model.named_parameters()]
    patterns = [f"*{key}*" for key in given["nowd_keys"] if any(key in name for name in names)]
    groups = measured_groups(model, weight_decay=0.5, no_decay=patterns)
    for kind, decay in ("decay", 0.5), ("no_decay", 0.0):
        found = [name.removeprefix("inner.") for name, group in groups.items() if group["weight_decay"] == decay]
        assert found == expected[kind]
