"""Each feature of the recipe is a plain loop, gives the same run on two ranks, and resumes bit for bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import pytest
import torch
from timm.optim import Lookahead, create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3, dispatch_clip_grad
from torch import nn
from torch.nn import functional
from torch.optim import SGD, AdamW, lr_scheduler

from tests import toys
from tests.optim.probes import Net, net_task
from tests.runs import assert_same_run, assert_weights, train

STEPS, LR, DECAY = 9, 0.05, 0.1
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def groups_of(model, lr_scale=lambda name: 1, decay_scale=lambda name: 1):
    return [
        {"params": [p], "lr": LR * lr_scale(name), "weight_decay": DECAY * decay_scale(name) * (p.ndim > 1)}
        for name, p in model.named_parameters()
    ]


def sgd(lr_scale=lambda name: 1, decay_scale=lambda name: 1, **options):
    return lambda model: SGD(groups_of(model, lr_scale, decay_scale), momentum=0.9, **options)


def shares(*values):
    """The lr of each step, as a share of the peak."""
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, [*values, 0].__getitem__)


def clip(value, mode, spared=0):
    return lambda model: dispatch_clip_grad(list(model.parameters())[: -spared or None], value, mode)


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS)


def chained(optimizer):
    """Each lr follows from the one before, so a scale left on a group would compound."""
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.8)]
    return lr_scheduler.ChainedScheduler(parts)


def anneal_decay(optimizer, t):
    for group in optimizer.param_groups:
        if group["params"][0].ndim > 1:
            group["weight_decay"] = 0.5 - 0.2 * (1 + math.cos(math.pi * t / 8))


def raise_beta2(optimizer, t):
    for group in optimizer.param_groups:
        group["betas"] = 0.9, max(0.5, 1 - 1 / t**0.8 if t else 0)


def timm_cosine(optimizer, t):
    arguments = {"num_epochs": 3, "warmup_epochs": 1, "warmup_lr": LR / 10, "min_lr": 0.002}
    create_scheduler_v2(optimizer, step_on_epochs=False, updates_per_epoch=3, **arguments)[0].step_update(t)


class Matched(Net):
    def group_matcher(self, coarse=False):
        return {"stem": r"^gain|^position", "blocks": [(r"^stem", (0,)), (r"^blocks", (1,))]}

    def no_weight_decay(self):
        return {"position"}


@dataclass
class Feature:
    settings: dict
    fields: dict = field(default_factory=dict)
    # The plain loop's parts:
    optimizer: Callable = field(default_factory=sgd)
    scheduler: Callable = lambda optimizer: shares(*[1] * STEPS)(optimizer)
    before_step: Callable = lambda optimizer, t: None
    clip: Callable = lambda model: None


def optimizer(**settings):
    return {"optimizer": {"name": "momentum", "lr": LR, "weight_decay": DECAY} | settings}


OWN = {"optimizer": {"lr": LR, "weight_decay": DECAY}}
HEAD_FAST = [{"match": "head.*", "lr_scale": 3}]
LAYERS = {"blocks.0": 1 / 4, "blocks.1": 1 / 2, "head.wei": 1, "head.bia": 1}
FEATURES = {
    "arguments": Feature(
        optimizer(name="adamw", betas=[0.8, 0.9], eps=1e-4, args={"amsgrad": True}),
        optimizer=lambda model: AdamW(groups_of(model), betas=(0.8, 0.9), eps=1e-4, amsgrad=True),
    ),
    "dampening": Feature(optimizer(name="sgd", args={"dampening": 0.3}), optimizer=sgd(dampening=0.3)),
    "Task.optimizer": Feature(
        optimizer(name="adamw", groups=HEAD_FAST),
        {"optimizer": lambda groups: SGD(groups, momentum=0.9)},
        sgd(lambda name: 3 if "head" in name else 1),
    ),
    "Task.optimizer with its own lr": Feature(
        {"optimizer": {"lr_batch": 4}},
        {"optimizer": lambda groups: SGD(groups, LR, 0.9, weight_decay=DECAY)},
        sgd(lambda name: 2),
    ),
    "Task.optimizer that wraps another": Feature(
        OWN,
        {"optimizer": lambda groups: Lookahead(SGD(groups, momentum=0.9), k=2)},
        lambda model: Lookahead(sgd()(model), k=2),
    ),
    "groups": Feature(
        optimizer(groups=[*HEAD_FAST, {"match": "*.weight", "lr_scale": 0.5, "weight_decay_scale": 2}]),
        optimizer=sgd(
            lambda name: (3 if "head" in name else 1) * (0.5 if "weight" in name else 1),
            lambda name: 2 if "weight" in name else 1,
        ),
    ),
    "no_decay": Feature(optimizer(no_decay=["pos*"]), optimizer=sgd(decay_scale=lambda name: name != "position")),
    "layer_decay by blocks": Feature(optimizer(layer_decay=0.5), optimizer=sgd(lambda n: LAYERS.get(n[:8], 1 / 8))),
    "layer_decay by group_matcher": Feature(
        optimizer(layer_decay=0.5),
        {"model": Matched},
        lambda model: create_optimizer_v2(model, "momentum", LR, DECAY, layer_decay=0.5),
        before_step=lambda optimizer, t: [group.update(lr=LR * group["lr_scale"]) for group in optimizer.param_groups],
    ),
    "freeze": Feature(optimizer(freeze=["stem.*"]), optimizer=sgd(lambda name: "stem" not in name)),
    "train_only": Feature(optimizer(train_only=["head.*"]), optimizer=sgd(lambda name: "head" in name)),
    "lr_batch by sqrt": Feature(optimizer(lr_batch=32, lr_scaling="sqrt"), optimizer=sgd(lambda name: 0.5)),
    "lr_batch with a decay corrected by the peak lr": Feature(
        optimizer(name="sgdc", lr_batch=16),
        optimizer=lambda model: create_optimizer_v2(model, "sgdc", LR / 2, DECAY),
    ),
    "constant": Feature(
        {"schedule": {"warmup": "1 epoch", "start": 0.1}}, scheduler=shares(0.1, 0.4, 0.7, 1, 1, 1, 1, 1, 1)
    ),
    "cosine": Feature(
        {"schedule": {"name": "cosine", "end": 0.2}},
        scheduler=lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS - 1, LR * 0.2),
    ),
    "linear": Feature(
        {"schedule": {"name": "linear", "warmup": "20%", "start": 0, "hold": 1 / 3, "end": 0.2}},
        scheduler=shares(0, 0.5, 1, 1, 1, 0.8, 0.6, 0.4, 0.2),
    ),
    "exponential": Feature(
        {"schedule": {"name": "exponential", "end": 2**-8}},
        scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    ),
    "lin<T>": Feature(
        {"schedule": {"name": "lin0.5", "end": 0.2}}, scheduler=shares(1, 0.95, 0.9, 0.85, 0.8, 0.65, 0.5, 0.35, 0.2)
    ),
    "timm/cosine": Feature(
        {"schedule": {"name": "timm/cosine", "warmup": "1 interval", "start": 0.1, "args": {"min_lr": 0.002}}},
        before_step=timm_cosine,
    ),
    "weight_decay_end": Feature({"schedule": {"weight_decay_end": 0.5}}, before_step=anneal_decay),
    "beta2_power": Feature(
        optimizer(name="adamw", betas=[0.9, 0.5]) | {"schedule": {"beta2_power": 0.8}},
        optimizer=lambda model: AdamW(groups_of(model)),
        before_step=raise_beta2,
    ),
    "Task.scheduler": Feature(
        optimizer(groups=HEAD_FAST), {"scheduler": chained}, sgd(lambda name: 3 if "head" in name else 1), chained
    ),
    "Task.scheduler that moves the momentum": Feature({}, {"scheduler": one_cycle}, scheduler=one_cycle),
    "clip norm": Feature({"clip": {"value": 0.5}}, clip=clip(0.5, "norm")),
    "clip value": Feature({"clip": {"mode": "value", "value": 0.02}}, clip=clip(0.02, "value")),
    "clip agc": Feature({"clip": {"mode": "agc", "value": 0.05}}, clip=clip(0.05, "agc", spared=2)),
    "Task.clip": Feature(
        {},
        {"clip": lambda parameters: nn.utils.clip_grad_norm_(parameters, 2.0, norm_type=1)},
        clip=lambda model: nn.utils.clip_grad_norm_(model.parameters(), 2.0, norm_type=1),
    ),
    "ema": Feature({"ema": {"decay": 0.7, "device": "cpu"}}),
    "deterministic": Feature({"deterministic": True}),
    "fp32": Feature({"precision": "fp32"}, optimizer=sgd(fused=True)),
    "bf16": Feature({"precision": "bf16"}, optimizer=sgd(fused=True)),
    "fp16": Feature({"precision": "fp16"}, optimizer=sgd(fused=True)),
}


def plain_run(feature, task):
    """The final weights, timm's average of them, and the loss scale of each step."""
    precision = feature.settings.get("precision", "fp64")
    dtype = torch.float64 if precision == "fp64" else torch.float32
    model = toys.seeded(task.model).to(dtype)
    optimizer, average, scales = feature.optimizer(model), ModelEmaV3(model, decay=0.7), []
    scheduler, scaler = feature.scheduler(optimizer), torch.GradScaler("cpu", enabled=precision == "fp16")
    for t, (inputs, targets) in enumerate(toys.whole_batches(task.train_data, 8, STEPS)):
        feature.before_step(optimizer, t)
        model.zero_grad()
        for micro_inputs, micro_targets in zip(inputs.to(dtype).split(4), targets.split(4), strict=True):
            with torch.autocast("cpu", DTYPES.get(precision), enabled=precision in DTYPES):
                loss = functional.cross_entropy(model(micro_inputs), micro_targets) / 2
            scaler.scale(loss).backward()
        feature.clip(model)
        scales.append(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        average.update(model)
    return model.state_dict(), average.module.state_dict(), scales


def settings_of(feature):
    common = {"duration": f"{STEPS} steps", "batch": {"size": 8, "micro": 4}, "data": {"shuffle": False}}
    return common | optimizer() | feature.settings


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.slow
def test_feature_is_the_plain_loop_on_one_rank_on_two_and_after_a_resume(name, tmp_path):
    feature = FEATURES[name]
    task, settings = net_task(**feature.fields), settings_of(feature)
    weights, average, _ = plain_run(feature, task)

    unbroken = train(task, **settings)
    train(task, run_dir=tmp_path, stop_after="5 steps", **settings)

    assert_weights(unbroken.weights, weights, 1e-12)
    assert_weights(unbroken.ema or {}, average if "ema" in settings else {}, 1e-12)
    assert_same_run(train(task, run_dir=tmp_path, **settings), unbroken)
    assert_same_run(train(task, "ddp=2", **settings), unbroken, 1e-12)


def test_fp16_overflows_where_gradscaler_does_and_that_is_no_divergence(tmp_path):
    def steep():
        model = Net()
        model.head.weight.data *= 64
        return model

    # No momentum, as PyTorch's fused SGD leaves that uninitialised when GradScaler skips its first step.
    feature = Feature(
        {"precision": "fp16", "max_skipped": 1} | optimizer(momentum=0),
        optimizer=lambda model: SGD(groups_of(model), fused=True),
    )
    task, settings = net_task(model=steep), settings_of(feature)
    weights, _, scales = plain_run(feature, task)

    unbroken = train(task, **settings)
    train(task, "ddp=2", run_dir=tmp_path, stop_after="2 steps", **settings)

    skipped = [line["skipped"] for line in unbroken.lines]
    assert skipped[:3] == [True] * 3 and not all(skipped)
    assert [line["loss_scale"] for line in unbroken.lines] == scales
    assert_weights(unbroken.weights, weights)
    assert_same_run(train(task, "ddp=2", run_dir=tmp_path, **settings), unbroken, 1e-12)


def test_the_default_ema_of_a_short_run_is_timms_with_its_warm_up():
    task, model = toys.batchnorm_task(), toys.seeded(toys.batchnorm_model)
    average, optimizer, steps = ModelEmaV3(model, use_warmup=True), AdamW(toys.decay_groups(model, 0.1), 0.01), count(1)
    initial = model[3].weight.detach().clone()
    batches = toys.whole_batches(task.train_data, 12, 20)
    toys.plain_loop(model, batches, optimizer, None, lambda: average.update(model, next(steps)))

    result = train(task, batch={"size": 12}, data={"shuffle": False}, ema={})

    assert_weights(result.ema, average.module.state_dict(), 1e-12)
    head = result.ema["3.weight"]
    assert (head - result.weights["3.weight"]).norm() < (head - initial).norm()


def test_ema_covers_buffers_as_timms_does(tmp_path):
    task, model = toys.batchnorm_task(), toys.seeded(toys.batchnorm_model)
    average, optimizer = ModelEmaV3(model, decay=0.7), AdamW(toys.decay_groups(model, 0.1), 0.01)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 8), optimizer, None, lambda: average.update(model))
    settings = {"duration": "8 steps", "batch": {"size": 12}, "data": {"shuffle": False}, "ema": {"decay": 0.7}}

    unbroken = train(task, **settings)
    train(task, run_dir=tmp_path, stop_after="3 steps", **settings)

    assert_weights(unbroken.ema, average.module.state_dict(), 1e-12)
    assert_same_run(train(task, run_dir=tmp_path, **settings), unbroken)
