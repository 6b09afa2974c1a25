"""Settings that change the update as the run goes on, each against PyTorch or timm."""

import pytest
import torch
from timm.utils import ModelEmaV3
from torch.nn import functional

import samerun
from tests import toys
from tests.runs import assert_same_run, assert_weights, logged, make_trainer, train

ORDERED = {"duration": "8 steps", "data": {"shuffle": False}}
LAYOUTS = ["single", "zero=2", "fsdp=2", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ddp=2", "tp=2"))]


def batches(steps=8):
    return toys.whole_batches(toys.tied_task().train_data, 12, steps)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_group_is_frozen_until_its_start_and_has_its_own_arguments(layout, tmp_path):
    model, steps = toys.seeded(toys.TiedModel), iter(range(1, 9))
    late = list(model.blocks[0].requires_grad_(False).parameters())
    groups = [{"params": late, "betas": (0.5, 0.9)}, {"params": [p for p in model.parameters() if p.requires_grad]}]
    toys.plain_loop(
        model,
        batches(),
        torch.optim.AdamW(groups, 0.01, eps=1e-3, weight_decay=0.0),
        after_backward=lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5),
        after_step=lambda: model.requires_grad_(True) if next(steps) == 3 else None,
    )
    group = {"match": "blocks.0.*", "start": "3 steps", "args": {"betas": [0.5, 0.9]}}
    settings = ORDERED | {"optimizer": {"lr": 0.01, "eps": 1e-3, "groups": [group]}, "clip": {"value": 0.5}}
    train(toys.tied_task(), layout, run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_weights(train(toys.tied_task(), layout, run_dir=tmp_path, **settings).weights, model.state_dict(), 1e-12)


@pytest.mark.parametrize(
    ("group", "message"),
    [({"args": {"beta": 0.5}}, "beta"), ({"args": {"lr": 0.5}}, "lr_scale"), ({"start": "9 steps"}, "start")],
)
def test_bad_groups_are_named(group, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(toys.tied_task(), optimizer={"groups": [{"match": "blocks.0.*"} | group]}, **ORDERED)


def test_plateau_is_pytorchs_across_a_resume_on_another_layout(tmp_path):
    task, model, rates = toys.tied_task(), toys.seeded(toys.TiedModel), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    rule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    def evaluate():
        rates.append(optimizer.param_groups[0]["lr"])
        rule.step(functional.cross_entropy(model(task.val_data.tokens), task.val_data.targets).item())

    toys.plain_loop(model, batches(12), optimizer, after_step=evaluate)
    settings = ORDERED | {"duration": "12 steps", "optimizer": {"name": "momentum", "lr": 0.5}, "run_dir": tmp_path}
    settings |= {"schedule": {"plateau": {"factor": 0.5, "patience": 1}}, "eval": {"every": "1 step"}}
    for step, layout in [(3, "single"), (6, "fsdp=2"), (12, "single")]:
        run = train(task, layout, stop_after=f"{step} steps", **settings)
    assert len(set(rates)) > 2
    assert [line["lr"] for line in logged(tmp_path) if "lr" in line] == rates
    assert_weights(run.weights, model.state_dict(), 1e-10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, r"eval\.every"), ({"eval": {"every": "1 step"}}, r"plateau\.metric is val/top1, but the run logs.*val/loss")],
)
def test_plateau_needs_its_metric(settings, message):
    with pytest.raises(samerun.InputError, match=message):
        train(toys.tied_task(), schedule={"plateau": {"metric": "val/top1"}}, **settings)


def test_ema_warmup_is_timms():
    model, steps = toys.seeded(toys.TiedModel), iter(range(1, 9))
    model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())  # timm moves a tied tensor twice
    average, start = (
        ModelEmaV3(model, decay=0.7, use_warmup=True),
        {k: v.clone() for k, v in model.state_dict().items()},
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    toys.plain_loop(model, batches(), optimizer, after_step=lambda: average.update(model, next(steps)))
    model.load_state_dict(start)
    settings = {"optimizer": {"name": "momentum", "lr": 0.1}, "ema": {"decay": 0.7, "warmup": True}}
    run = train(toys.tied_task(model=model), **ORDERED | settings)
    assert_weights(run.ema, average.module.state_dict(), 1e-12)


@pytest.mark.parametrize("layout", ["single", "zero=2", "fsdp=2"])
def test_schedule_free_optimizer_is_scored_and_saved_at_its_eval_point(layout, tmp_path):
    from schedulefree import AdamWScheduleFree

    def make(groups):
        return AdamWScheduleFree(groups, lr=0.02, eps=1e-3)

    task, model = toys.tied_task(optimizer=make), toys.seeded(toys.TiedModel)
    (optimizer := make(model.parameters())).train()
    toys.plain_loop(model, batches(), optimizer)
    optimizer.eval()
    settings = ORDERED | {"optimizer": {}, "eval": {"every": "2 steps"}}
    train(task, layout, run_dir=tmp_path, stop_after="3 steps", **settings)
    run = train(task, layout, run_dir=tmp_path, **settings)
    assert_same_run(run, train(task, layout, **settings))
    assert_weights(run.weights, model.state_dict(), 1e-12)
    score = functional.cross_entropy(model(task.val_data.tokens), task.val_data.targets).item()
    assert run.lines[-1]["val/loss"] == pytest.approx(score, abs=1e-12)
    assert_weights(make_trainer(toys.tied_task(), init={"path": tmp_path}).weights(), run.weights)
