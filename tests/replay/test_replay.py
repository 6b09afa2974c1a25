"""`trainer.replay`, against a plain loop and on every layout."""

import json
import math
import os
import shutil
import statistics
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from tests import toys
from tests.replay import subjects
from tests.replay.subjects import BAD, BATCH, SETTINGS, STEP
from tests.runs import assert_weights, logged, make_trainer, on_layout, train

slow, lengthy = pytest.mark.slow, pytest.mark.lengthy


def replayed(task, run_dir, step=STEP, layout="single", hooks=(), **settings):
    """Trains, unless the run is finished. All ranks must give the same account."""

    def run():
        trainer = make_trainer(task, hooks, **SETTINGS | settings, run_dir=run_dir, layout=layout)
        trainer.fit()
        return trainer.replay(step)

    first, *others = on_layout(layout, run)
    assert all(other == first for other in others)
    return first


def told(task, run_dir, capsys, step=STEP, hooks=(), **settings):
    trainer = samerun.Trainer(task, samerun.Config(**SETTINGS | settings, run_dir=run_dir), hooks)
    trainer.fit()
    capsys.readouterr()
    trainer.replay(step)
    return capsys.readouterr().out


def test_a_metric_function_changes_nothing_in_the_account(tmp_path):
    def scored(output, target):
        worst = (lambda errors: errors.abs().max()), output - target
        return {"loss": functional.mse_loss(output, target), "worst": worst}

    plain = replayed(subjects.task(bad_target=30.0), tmp_path / "plain")
    account = replayed(subjects.task(bad_target=30.0, criterion=scored, val_data=subjects.data()), tmp_path / "scored")
    assert account["same_bits"] and account["suspects"] == plain["suspects"] == [BAD]


def by_hand(dataset):
    """By index each sample's loss and norm, and by name each parameter's four norms."""
    model = toys.seeded(subjects.model)
    optimizer = torch.optim.AdamW(toys.decay_groups(model, 0.1), lr=0.01)
    samples, norms = {}, {name: [] for name, _ in model.named_parameters()}
    for step, (inputs, targets) in enumerate(toys.whole_batches(dataset, BATCH, STEP), 1):
        for place in range(BATCH) if step == STEP else ():
            loss = functional.mse_loss(model(inputs[place]), targets[place].double())
            gradients = torch.autograd.grad(loss, [*model.parameters()])
            samples[(step - 1) * BATCH + place] = loss.item(), math.hypot(*(g.norm() for g in gradients))
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), targets.double()).backward()
        before = [tensor.detach().clone() for tensor in model.parameters()]
        optimizer.step()
        for (name, tensor), old in zip(model.named_parameters(), before, strict=True):
            norms[name] = [tensor.grad.norm().item(), (tensor - old).norm().item(), *norms[name][:2]]
    return samples, norms


def assert_as_by_hand(account, dataset, tolerance=1e-9):
    samples, norms = by_hand(dataset)
    assert [one["index"] for one in account["samples"]] == sorted(samples, key=lambda index: -samples[index][1])
    for one in account["samples"]:
        assert (one["loss"], one["grad_norm"]) == pytest.approx(samples[one["index"]], rel=tolerance)
    assert [one["name"] for one in account["parameters"]] == [*norms]
    for name, *values in map(dict.values, account["parameters"]):
        assert values == pytest.approx(norms[name], rel=tolerance)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("single", {}),
        ("single", {"checkpoint": {"every": "13 steps"}}),
        ("single", {"randomness": "sample", "parallel": {"activation_checkpointing": True}}),
        ("ddp=2", {}),
        ("fsdp=2", {}),
        pytest.param("zero=2", {}, marks=slow),
        pytest.param("tp=2", {}, marks=slow),
        pytest.param("pp=2", {}, marks=slow),
        pytest.param("pp=2", {"parallel": {"pipeline_schedule": "zero-bubble", "pipeline_chunks": 1}}, marks=lengthy),
        pytest.param("ddp=2", {"exact": True}, marks=slow),
        pytest.param("fsdp=3", {"exact": True}, marks=lengthy),
        pytest.param("fsdp=2,pp=2", {"exact": True}, marks=lengthy),
        pytest.param("ddp=2,tp=2", {}, marks=lengthy),
        pytest.param("single", {"compile": True}, marks=lengthy),
    ],
)
def test_samples_and_parameters_have_the_norms_of_a_plain_loop(layout, settings, tmp_path):
    task = subjects.task(bad_target=30.0)
    account = replayed(task, tmp_path, layout=layout, **settings)
    assert (account["reproduced"], account["same_bits"], account["first_non_finite"]) == (True, True, None)
    assert account["suspects"] == [BAD]
    assert_as_by_hand(account, task.train_data)


@lengthy
@pytest.mark.parametrize("stage", [2, 3])
def test_on_deepspeed(stage, tmp_path):
    task = subjects.task(bad_target=30.0)
    account = replayed(task, tmp_path, layout="deepspeed=2", precision="fp32", parallel={"deepspeed_stage": stage})
    assert (account["reproduced"], account["suspects"]) == (True, [BAD])
    assert_as_by_hand(account, task.train_data, 1e-3)


@pytest.mark.parametrize("exact", [False, True])
def test_a_run_of_several_ranks_is_replayed_in_one_process(exact, tmp_path):
    task = subjects.task(bad_target=30.0)
    train(task, "fsdp=2", **SETTINGS, run_dir=tmp_path, precision="fp32", exact=exact)
    account = replayed(task, tmp_path, precision="fp32", exact=exact)
    assert (account["reproduced"], account["suspects"]) == (True, [BAD])
    assert account["same_bits"] or not exact


@pytest.mark.parametrize("middle", [subjects.Loud, subjects.Root])
@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("single", {"precision": "fp32"}),
        ("single", {"precision": "bf16", "parallel": {"activation_checkpointing": True}}),
        ("fsdp=2", {"precision": "bf16"}),
        pytest.param("fsdp=2", {"precision": "bf16", "parallel": {"param_dtype": "bf16"}}, marks=slow),
        pytest.param("pp=2", {"precision": "fp32"}, marks=slow),
        pytest.param("tp=2", {"precision": "fp32"}, marks=slow),
        pytest.param("ddp=2", {"precision": "fp16"}, marks=lengthy),
    ],
)
def test_an_overflow_is_traced_to_its_layer(middle, layout, settings, tmp_path):
    account = replayed(subjects.task(middle), tmp_path, layout=layout, **settings)
    assert (account["reproduced"], account["first_non_finite"], account["suspects"]) == (True, "2.3", [])
    assert json.loads(json.dumps(account, allow_nan=False))["grad_norm"] is None


def test_a_sample_that_is_not_finite_is_named(tmp_path, capsys):
    text = told(subjects.task(bad_input=math.nan), tmp_path, capsys)
    assert "first output that is not finite is that of 0.\nThe input was not finite either" in text
    assert f"This sample accounts for it:\n  index {BAD}\n" in text
    assert f"'step': {STEP - 1}}}, skip={{'steps': [{STEP}]}})" in text


def test_an_ordinary_step_has_no_suspect(tmp_path, capsys):
    assert "That is no spike" in told(subjects.task(), tmp_path, capsys)


def test_a_step_is_replayed_under_the_settings_that_held_then(tmp_path, capsys):
    task, kept = subjects.task(), {"checkpoint": {"keep": 1}, "precision": "fp32"}
    train(task, **SETTINGS | kept, run_dir=tmp_path, stop_after="12 steps")
    changed = kept | {"optimizer": {"lr": 1.0}, "batch": {"size": 6}, "resume": {"accept_changes": True}}
    train(task, **SETTINGS | changed, run_dir=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/step-00000012")
    text = told(task, tmp_path, capsys, **changed)
    assert "from the start, is reproduced to the bit" in text
    assert "No single sample is to blame.\nThe lr rose from 0.01 to 1 at step 13." in text
    assert "A resume after step 12 changed batch.size: 12 -> 6" in text
    early = replayed(task, tmp_path, 5, **changed)
    assert (early["same_bits"], len(early["samples"])) == (True, 12)


@pytest.mark.parametrize(("layout", "by"), [("single", 1e-6), ("ddp=2", 0.1)])
def test_one_changed_weight_is_found_at_its_step(layout, by, tmp_path):
    train(subjects.task(), layout, [subjects.Flip(8, by)], **SETTINGS, run_dir=tmp_path, precision="fp32")
    assert replayed(subjects.task(), tmp_path, 8, precision="fp32")["reproduced"] is True
    account = replayed(subjects.task(), tmp_path, precision="fp32")
    assert (account["reproduced"], account["first_mismatch"]) == (False, 9)


def test_code_that_is_not_deterministic_is_told_from_hardware(tmp_path, capsys):
    def noisy(output, target):
        return functional.mse_loss(output, target) * (1 + int.from_bytes(os.urandom(4)) / 2**36)

    text = told(subjects.task(criterion=noisy), tmp_path, capsys, batch={"size": BATCH})
    assert "is NOT reproduced.\nThe first to differ is step 1" in text
    assert "the step gave two losses, so the code is not deterministic" in text


class Counting(samerun.Hook):
    """Its state shapes the run."""

    def __init__(self):
        self.passes, self.ends = 0, 0

    def before_forward(self, event):
        self.passes += 1
        event.batch[0].mul_(1 + self.passes / 1000)

    def on_end(self, event):
        self.ends += 1

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


def test_it_leaves_the_trainer_its_hooks_and_the_folder_as_they_are(tmp_path):
    def task():
        return toys.batchnorm_task(model=toys.seeded(lambda: toys.batchnorm_model(0.2)))

    unbroken = train(task(), hooks=[Counting()], run_dir=tmp_path / "unbroken")
    trainer = make_trainer(task(), [hook := Counting()], run_dir=(run_dir := tmp_path / "run"))
    for step in trainer.steps():
        if step.number == 15:
            assert trainer.replay(15)["same_bits"]
    assert_weights(trainer.weights(), unbroken.weights)
    assert logged(run_dir) == logged(tmp_path / "unbroken")
    before = subjects.contents(run_dir)
    assert trainer.replay(20)["same_bits"]
    assert (subjects.contents(run_dir), hook.ends, hook.passes) == (before, 1, 120)


def test_one_model_is_built_at_a_time_and_none_is_left(tmp_path):
    built = weakref.WeakSet()

    def model():
        assert len(built) <= 1
        built.add(made := subjects.model())
        return made

    trainer = make_trainer(subjects.task(model=model), run_dir=tmp_path, checkpoint={"every": "10 steps"})
    trainer.fit()
    assert trainer.replay(11)["parameters"][0]["previous_grad_norm"] > 0
    assert len(built) == 1


def test_under_an_automatic_micro_batch_size(tmp_path):
    task = subjects.task(bad_target=30.0)
    account = replayed(task, tmp_path, batch={"size": BATCH, "micro": "auto"})
    assert (account["reproduced"], account["suspects"]) == (True, [BAD])
    assert_as_by_hand(account, task.train_data)


@pytest.mark.parametrize("kind", ["backbone", "new head", "hook", "loss"])
def test_code_that_holds_the_trainers_own_model_does_it_no_harm(kind, tmp_path):
    def trainer(name):
        own = toys.seeded(subjects.model)

        def with_new_head():
            own[3] = nn.Linear(6, 2)
            return own

        class Shrink(samerun.Hook):
            def after_step(self, event):
                own[0].weight.data.mul_(0.99)

        def loss(model, batch):
            return functional.mse_loss(model(batch[0]), batch[1]) + own[0].weight.square().sum()

        models = {"backbone": lambda: nn.Sequential(own, nn.Linear(2, 2)), "new head": with_new_head}
        fields = {"loss": loss, "criterion": None} if kind == "loss" else {}
        task, hooks = subjects.task(model=models.get(kind, own), **fields), [Shrink()] * (kind == "hook")
        return make_trainer(task, hooks, run_dir=tmp_path / name, checkpoint={"every": "5 steps"})

    (unbroken := trainer("unbroken")).fit()
    for step in (replaying := trainer("replaying")).steps():
        if step.number == 15 and kind in ("hook", "loss"):
            with pytest.raises(samerun.InputError, match="has used the trainer's own model"):
                replaying.replay(8)
        elif step.number == 15:
            assert replaying.replay(8)["same_bits"]
            with pytest.raises(samerun.InputError, match="the initial weights are gone"):
                replaying.replay(3)
    assert_weights(replaying.weights(), unbroken.weights())


def test_an_overflow_of_the_loss_scale_is_no_samples_fault(tmp_path, capsys):
    task = subjects.task(criterion=lambda output, target: 100 * functional.mse_loss(output, target))
    text = told(task, tmp_path, capsys, 2, precision="fp16")
    assert "overflowed at fp16's loss scale" in text and "no sample is to blame" in text and "To go on" not in text


def test_in_the_first_steps_a_bad_sample_is_told_from_too_high_an_lr(tmp_path):
    diverging = {"optimizer": {"name": "sgd", "lr": 5.0}}
    assert [replayed(subjects.task(), tmp_path / "lr", step, **diverging)["suspects"] for step in (3, 4)] == [[], []]
    task = subjects.task()
    task.train_data.tensors[1][[2, 40]] = 30.0
    assert [replayed(task, tmp_path / "bad", step)["suspects"] for step in (1, 4)] == [[2], [40]]


def test_the_accounts_settings_make_the_branch(tmp_path):
    task = subjects.task(bad_target=30.0)
    account = replayed(task, tmp_path, stop_after="15 steps")
    branch = train(task, **SETTINGS | {"stop_after": "15 steps"} | account["branch"])
    assert_weights(branch.weights, train(task, **SETTINGS, skip={"steps": [STEP]}).weights)


def test_a_large_instance_is_replayed_from_a_checkpoint_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("samerun.engine.replay.spare._MOST_KEPT_BYTES", 0)
    trainer = make_trainer(subjects.task(model=subjects.model()), run_dir=tmp_path, checkpoint={"every": "10 steps"})
    trainer.fit()
    assert trainer.replay(12)["same_bits"]
    with pytest.raises(samerun.InputError, match="Give a function that builds the model"):
        trainer.replay(5)


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    settings = {"checkpoint": {"every": "6 steps"}}
    assert replayed(subjects.task(), tmp_path, **settings)["from_step"] == 12
    next((tmp_path / "checkpoints/step-00000012").glob("*.safetensors")).write_bytes(b"")
    account = replayed(subjects.task(), tmp_path, **settings)
    assert (account["from_step"], account["same_bits"]) == (6, True)


def test_steps_that_cannot_be_reached_are_refused(tmp_path):
    train(subjects.task(), **SETTINGS, run_dir=tmp_path, stop_after="10 steps")
    other, accepting = subjects.task(bad_target=1.0), {"resume": {"accept_changes": True}}
    assert replayed(other, tmp_path, **accepting)["same_bits"]
    with pytest.raises(samerun.InputError, match=r"not the one that trained step 5 .*\n  train_data"):
        replayed(other, tmp_path, 5, **accepting)
    for step in 0, 17:
        with pytest.raises(samerun.InputError, match=f"has no step {step} to replay. Its log goes from step 1 to 16"):
            replayed(other, tmp_path, step, **accepting)
    with pytest.raises(samerun.InputError, match="Set run_dir"):
        make_trainer(other).replay(1)


def test_a_run_that_needs_its_evaluations_is_replayed_from_before_a_change(tmp_path):
    task, settings = toys.batchnorm_task(), {"schedule": {"plateau": {}}, "eval": {"every": "2 steps"}}
    train(task, **SETTINGS | settings, run_dir=tmp_path, stop_after="8 steps")
    assert replayed(task, tmp_path, 5, clip={"value": 1.0}, resume={"accept_changes": True}, **settings)["same_bits"]


def test_a_branch_from_step_0_with_a_fresh_optimizer_is_replayed_without_that_checkpoint(tmp_path):
    train(subjects.task(), **SETTINGS, run_dir=tmp_path / "parent")
    settings = {"resume": {"path": tmp_path / "parent", "step": 0, "optimizer": False}, "checkpoint": {"keep": 1}}
    account = replayed(subjects.task(), tmp_path / "branch", **settings)
    assert account["same_bits"] and not (tmp_path / "branch/checkpoints/step-00000000").exists()


def test_of_several_phases_the_one_with_the_spike_is_told(tmp_path):
    def first(model, batch):
        return model[0](batch[0]).square().mean()

    def second(model, batch):
        return functional.mse_loss(model(batch[0]), batch[1])

    phases = {"first": samerun.Phase(first, trains="0.*"), "second": samerun.Phase(second, trains="[123].*")}
    account = replayed(subjects.task(bad_target=30.0, criterion=None, phases=phases), tmp_path)
    assert (account["same_bits"], account["phase"], account["suspects"]) == (True, "second", [BAD])


@pytest.mark.parametrize("layout", ["single", pytest.param("fsdp=2", marks=slow)])
def test_a_loss_over_the_whole_batch(layout, tmp_path):
    def batch_loss(model, embedded):
        return functional.mse_loss(embedded[0] - embedded[0].mean(0), embedded[1])

    parts = {"embed": lambda model, batch: (model(batch[0]), batch[1]), "batch_loss": batch_loss}
    account = replayed(subjects.task(bad_target=30.0, criterion=None, **parts), tmp_path, layout=layout)
    assert (account["same_bits"], account["suspects"], account["samples"][0]["loss"]) == (True, [BAD], None)


def test_a_model_that_needs_a_full_micro_batch_on_a_stream(tmp_path):
    class Stream:
        def __iter__(self):
            return iter(subjects.data(bad_target=30.0))

    def loss(model, batch):
        return functional.mse_loss(model(batch[0].view(3, 5)), batch[1])

    account = replayed(subjects.task(train_data=Stream(), criterion=None, loss=loss), tmp_path)
    assert (account["same_bits"], account["suspects"]) == (True, [BAD])
    assert_as_by_hand(account, subjects.data(bad_target=30.0))


@pytest.mark.parametrize("buffers", ["sequential", "averaged"])
def test_dropout_batchnorm_and_a_plateau(buffers, tmp_path):
    settings = {"schedule": {"plateau": {"patience": 0}}, "eval": {"every": "2 steps"}, "optimizer": {"lr": 0.3}}
    account = replayed(toys.batchnorm_task(0.2), tmp_path, layout="ddp=2", buffers=buffers, **settings)
    assert account["same_bits"]
    assert logged(tmp_path)[-2]["lr"] < 0.3


@pytest.mark.parametrize("layout", ["single", "ddp=2", pytest.param("pp=2", marks=slow)])
def test_under_batchnorm_each_sample_has_the_loss_that_it_had(layout, tmp_path):
    account = replayed(toys.splittable_task(), tmp_path, layout=layout)
    assert account["same_bits"]
    assert sum(one["loss"] for one in account["samples"]) / BATCH == pytest.approx(account["loss"], rel=1e-9)


@pytest.mark.parametrize("value", [1e3, math.inf])
def test_an_input_that_ruins_batchnorm_for_its_neighbours_is_the_one_suspect(value, tmp_path):
    inputs, labels = toys.points(BATCH * 40).tensors
    inputs[bad := 39 * BATCH + 2] = value
    task = toys.batchnorm_task(train_data=torch.utils.data.TensorDataset(inputs, labels))
    account = replayed(task, tmp_path, 40, duration="40 steps", batch={"size": BATCH}, optimizer={"lr": 0.03})
    assert account["suspects"] == [bad]


def test_under_randomness_sample_each_sample_has_the_draws_that_it_had(tmp_path):
    account = replayed(subjects.task(lambda: nn.Dropout(0.5)), tmp_path, randomness="sample")
    assert sum(one["loss"] for one in account["samples"]) / BATCH == pytest.approx(account["loss"], rel=1e-12)


def test_what_the_steps_before_had_is_their_median(tmp_path, capsys):
    text = told(toys.tied_task(), tmp_path, capsys, step=6)
    loss, norm = (statistics.median(line[name] for line in logged(tmp_path)[:5]) for name in ("loss", "grad_norm"))
    assert f"The steps before had about loss {loss:.4g}, grad_norm {norm:.4g}." in text
