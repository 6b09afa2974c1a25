"""Steps that must not update, and parameters that a step must not touch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from samerun.optim.loss_scale import LossScale
from tests import toys
from tests.optim.probes import logged_values, net_task, tiny_task
from tests.runs import assert_weights, logged, make_trainer, on_layout, train

IN_ORDER = {"batch": {"size": 8, "micro": 4}, "data": {"shuffle": False}}


def state_of(trainer):
    """Copies of all tensors that an update changes. Optimizer state of zeros is as good as none."""
    state = trainer._run.phases[0].updater.optimizer.state
    moments = {f"{id(p)}/{key}": torch.as_tensor(value).clone() for p in state for key, value in state[p].items()}
    averages = {f"ema/{name}": tensor for name, tensor in trainer.weights(ema=True).items()}
    return trainer.weights() | averages | {name: tensor for name, tensor in moments.items() if tensor.any()}


@pytest.mark.parametrize(
    ("layout", "name", "settings"),
    [
        ("single", "sgd", {}),
        ("single", "adagrad", {"precision": "fp32"}),
        ("single", "adamw", {"precision": "fp16"}),
        ("ddp=2", "adamw", {"precision": "fp32", "clip": {"value": 1.0}}),
        ("ddp=2", "sgd", {"precision": "fp32"}),
        ("ddp=2", "lamb", {"clip": {"mode": "agc", "value": 0.1}}),
        ("zero=2", "adamw", {}),
    ],
)
@pytest.mark.slow
def test_nan_on_one_rank_is_skipped_by_all_and_changes_nothing(layout, name, settings, tmp_path):
    data = toys.points(48)
    data.tensors[0][[5, 37], 0] = torch.nan  # in the second micro-batch of steps 1 and 5
    settings = IN_ORDER | settings | {"optimizer": {"name": name, "weight_decay": 0.1}, "ema": {"decay": 0.5}}

    def run():
        task = toys.batchnorm_task(train_data=data, val_data=None)
        trainer = make_trainer(task, layout=layout, run_dir=tmp_path, duration="6 steps", **settings)
        before, skipped = state_of(trainer), []
        for step in trainer.steps():
            after = state_of(trainer)
            assert all(tensor.isfinite().all() for tensor in after.values())
            if step.metrics["skipped"]:
                skipped.append(step.number)
                assert_weights(after, before)
            else:
                assert not torch.equal(after["ema/0.weight"], before["ema/0.weight"])
            before = after
        return skipped

    skipped, *others = on_layout(layout, run)
    assert all(other == skipped for other in others)
    assert [line["step"] for line in logged(tmp_path) if line["skipped"]] == skipped
    assert [line["step"] for line in logged(tmp_path) if line["loss"] is None] == [1, 5]
    assert skipped == [1, 5] or settings["precision"] == "fp16"  # which also skips its overflows


@pytest.mark.parametrize(
    ("name", "build"),
    [("adamw", lambda p: torch.optim.AdamW(p, 0.01)), ("momentum", lambda p: torch.optim.SGD(p, 0.01, 0.9))],
)
@pytest.mark.parametrize("fault", ["nan", "zero count"])
def test_run_with_skipped_steps_is_the_plain_loop_without_their_batches(name, build, fault):
    data, model = toys.points(48), toys.seeded(net_task().model)
    inputs, targets = data.tensors
    good = [batch for t, batch in enumerate(toys.whole_batches(data, 8, 6)) if t not in (0, 3)]
    toys.plain_loop(model, good, build(toys.decay_groups(model, 0.1)))
    if fault == "nan":
        inputs[[0, 24]] = torch.nan
    else:
        targets[:8] = targets[24:32] = -100

    optimizer = {"name": name, "lr": 0.01, "weight_decay": 0.1}
    run = train(net_task(train_data=data), duration="6 steps", optimizer=optimizer, max_skipped=2, **IN_ORDER)

    assert [line["step"] for line in run.lines if line["skipped"]] == [1, 4]
    assert_weights(run.weights, model.state_dict(), 1e-12)


def poisoned_task(samples, **fields):
    """Step k has sample k - 1, which gives a finite loss and a gradient of NaN if it is among `samples`."""

    def loss(model, batch):
        return model.weight.sum() + (model.bias - model.bias.detach() + (batch.item() not in samples)).sqrt().sum()

    return tiny_task(loss=loss, **fields)


ONE_BY_ONE = {"duration": "10 steps", "batch": {"size": 1}, "data": {"shuffle": False}}


def test_max_skipped_counts_steps_in_a_row_across_a_resume(tmp_path):
    assert train(poisoned_task({1, 2, 4, 5}), max_skipped=3, **ONE_BY_ONE).step == 10
    train(poisoned_task({2, 3, 4}), max_skipped=3, run_dir=tmp_path, stop_after="4 steps", **ONE_BY_ONE)
    with pytest.raises(samerun.TrainingError, match="3 steps in a row, up to step 5"):
        train(poisoned_task({2, 3, 4}), max_skipped=3, run_dir=tmp_path, **ONE_BY_ONE)


def test_steps_with_nothing_to_count_are_no_divergence():
    task = tiny_task(loss=lambda model, _: samerun.Mean(model.weight.sum() * 0, 0))
    assert logged_values(task, max_skipped=1, **ONE_BY_ONE)["skipped"] == [True] * 10


def test_skipped_step_moves_the_schedules_on():
    settings = ONE_BY_ONE | {"schedule": {"name": "cosine", "weight_decay_end": 0.3, "beta2_power": 9}}
    sound, skipping = (logged_values(poisoned_task(bad), **settings) for bad in (set(), {0, 4}))
    assert sum(skipping["skipped"]) == 2
    assert all(skipping[name] == sound[name] for name in ("lr", "weight_decay", "beta2"))


def test_tasks_clip_never_sees_a_skipped_step():
    task = poisoned_task({3}, clip=lambda tensors: nn.utils.clip_grad_norm_(tensors, 1.0, error_if_nonfinite=True))
    assert sum(logged_values(task, **ONE_BY_ONE)["skipped"]) == 1


@pytest.mark.parametrize("name", ["adamw", "sgd", "lookahead_sgd"])
@pytest.mark.parametrize("layout", ["single", "ddp=2"])
def test_parameter_that_no_micro_batch_used_is_not_updated(layout, name):
    from timm.optim import create_optimizer_v2

    def build():
        return nn.ModuleList(nn.Linear(5, 3) for _ in range(4))

    def per_micro_batch(experts, batch):
        return samerun.Mean(loss(experts, batch) * 4, 4)

    def loss(experts, batch):
        inputs, targets, expert = batch
        return functional.cross_entropy(experts[expert[0]](inputs), targets)

    # Expert 1 is used by one rank alone and then rests, 2 joins late, and 3 is never used.
    choices = torch.tensor([0, 1, 0, 0, 2, 0, 0, 0, 1, 1, 0, 0]).repeat_interleave(4)
    inputs, targets = toys.points(48).tensors
    model = toys.seeded(build)
    optimizer = create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
    for rows in torch.arange(48).view(6, 2, 4):
        optimizer.zero_grad()
        (sum(loss(model, (inputs[micro].double(), targets[micro], choices[micro])) for micro in rows) / 2).backward()
        optimizer.step()

    data = torch.utils.data.TensorDataset(inputs, targets, choices)
    task = samerun.Task(model=build, train_data=data, loss=per_micro_batch)
    settings = {"name": name, "lr": 0.01, "weight_decay": 0.1}
    run = train(task, layout, duration="6 steps", optimizer=settings, **IN_ORDER)

    assert_weights(run.weights, model.state_dict(), 1e-12)


def test_loss_scale_falls_and_grows_as_gradscalers_does():
    ours, theirs = LossScale(1, torch.device("cpu")), torch.GradScaler("cpu")
    weight = torch.zeros(1, requires_grad=True)
    optimizer, scales = torch.optim.SGD([weight]), set()
    for step in range(2020):
        overflowed = torch.tensor(step in (0, 7, 2015))
        weight.grad = theirs.scale(torch.tensor([torch.inf if overflowed else 0.0]))
        theirs.step(optimizer)
        theirs.update()
        ours.update(overflowed, overflowed)
        if step == 1000:
            state, ours = ours.state_dict(), LossScale(1, torch.device("cpu"))
            ours.load_state_dict(state)
        assert ours.scale == theirs.get_scale()
        scales.add((step > 2000, theirs.get_scale()))
    assert (True, 2.0**15) in scales


@pytest.mark.parametrize("layout", ["single", "ddp=2", "zero=2"])
def test_tiny_updates_move_bf16_weights_near_one(layout):
    def model():
        layer = nn.Linear(1, 1, dtype=torch.bfloat16)
        nn.init.ones_(layer.weight)
        return layer

    task = tiny_task(model=model, loss=lambda model, batch: model(torch.ones(len(batch), 1)).mean())
    run = train(task, layout, precision="bf16", duration="50 steps", optimizer={"lr": 1e-6}, **IN_ORDER)
    # A step of 1e-6 is 17 units in the last place of a float32 just below 1.
    assert run.weights["weight"].item() == 1 - 50 * 17 * 2**-24


def test_ema_copies_a_buffer_that_arithmetic_would_spoil():
    def model():
        layer = nn.Linear(1, 1)
        layer.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        return layer

    assert train(tiny_task(model=model), ema={"decay": 0.5}, **ONE_BY_ONE).ema["mask"].tolist() == [0, -torch.inf]
