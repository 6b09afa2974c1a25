"""`update_norm` in the log."""

import pytest
import torch
from torch import nn

import samerun
from samerun.optim import update_norm
from tests import toys
from tests.methods.subjects import Gan
from tests.optim.probes import net_task, tiny_task
from tests.runs import Recorder, allocated_peak, assert_same_run, logged, make_trainer, on_layout, train


def norms_in(lines, name="update_norm"):
    return {line["step"]: line[name] for line in lines if name in line}


def logged_and_true_norms(task, hooks=(), **settings):
    recorder, changes = Recorder(), {}
    trainer = make_trainer(task, [*hooks, recorder], **{"duration": "4 steps", "log": {"every": "1 step"}} | settings)
    before, names = trainer.weights(), dict(task.model().named_parameters())
    for step in trainer.steps():
        after = trainer.weights()
        changes[step.number] = torch.cat([(after[n] - before[n]).flatten() for n in names]).double().norm().item()
        before = after
    return norms_in(recorder.lines), changes


@pytest.mark.parametrize("bucket", [2**22, 100])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "fp32", "clip": {"value": 0.1}, "skip": {"steps": [2]}},
        {"optimizer": {"name": "sgd", "lr": 0.1, "freeze": ["blocks.0.*"]}, "precision": "bf16"},
        {
            "optimizer": {"name": "lamb", "groups": [{"match": "blocks.1.*", "start": "2 steps"}]},
            "skip": {"steps": 3},
        },
    ],
    ids=["adamw", "clipped", "frozen", "lamb"],
)
def test_it_is_the_norm_of_the_change_of_the_weights(settings, bucket, monkeypatch):
    monkeypatch.setattr(update_norm, "_BUCKET_VALUES", bucket)
    norms, changes = logged_and_true_norms(toys.tied_task(), **settings)
    assert norms == pytest.approx(changes, rel=1e-6 if "precision" in settings else 1e-12) and norms[4] > 0


@pytest.mark.parametrize("name", ["adamw", "sgd", "adagrad"])
@pytest.mark.parametrize(
    "layout",
    ["single", *(pytest.param(one, marks=pytest.mark.lengthy) for one in ("zero=2", "tp=2", "fsdp=2", "deepspeed=2"))],
)
def test_stepping_bucket_by_bucket_changes_no_bit(layout, name):
    def run(bucket):
        recorder, optimizer = Recorder(), {"name": name, "weight_decay": 0.1}
        settings = {"duration": "5 steps", "precision": "fp32", "clip": {"value": 0.5}, "log": {"every": "2 steps"}}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(update_norm, "_BUCKET_VALUES", bucket)
            trainer = make_trainer(toys.tied_task(), [recorder], layout=layout, optimizer=optimizer, **settings)
        trainer.fit()
        return {key: tensor.tolist() for key, tensor in trainer.weights().items()}, norms_in(recorder.lines)

    for (weights, norms), (others, other_norms) in on_layout(layout, lambda: (run(2**22), run(100))):
        assert weights == others and norms == pytest.approx(other_norms, rel=1e-6) and norms[5] > 0


def test_it_follows_weights_that_a_hook_replaces_or_that_are_not_contiguous():
    class Replacing(samerun.Hook):
        def after_step(self, event):
            event.model[2].weight.data = event.model[2].weight.data.clone()

    def model():
        return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 1))

    task = tiny_task(model=model, train_data=torch.randn(12, 2, 3, 3), loss=lambda model, x: model(x).square().mean())
    for hooks, settings in ([Replacing()], {}), ([], {"channels_last": True}):
        norms, changes = logged_and_true_norms(task, hooks, **settings)
        assert norms == pytest.approx(changes, rel=1e-12) and norms[4] > 0


def test_large_model_needs_no_copy_of_all_its_weights(monkeypatch):
    def peak(every):
        task = tiny_task(
            model=lambda: nn.Sequential(*(nn.Linear(128, 128) for _ in range(32))),
            loss=lambda model, _: model(torch.ones(1, 128)).sum(),
        )
        trainer = make_trainer(task, precision="fp32", batch={"size": 1}, log={"every": every})
        steps = trainer.steps()
        for _ in range(5):
            next(steps)
        trainer._run.placed.model.module.zero_grad()  # or freeing the last step's would count against the peak
        return allocated_peak(lambda: next(steps))

    monkeypatch.setattr(update_norm, "_BUCKET_VALUES", 2**15)
    assert peak("1 step") - peak("100 steps") < 32 * 128 * 128 * 4 / 8


def test_its_steps_depend_on_no_save_evaluation_or_stop(tmp_path):
    settings = {"duration": "11 steps", "log": {"every": "4 steps"}, "eval": {"every": "3 steps"}}
    saving = {"every": "5 steps", "best": {"metric": "loss"}}
    for stop in "6 steps", None:
        train(toys.tied_task(), run_dir=tmp_path, stop_after=stop, checkpoint=saving, **settings)
    assert [*norms_in(logged(tmp_path))] == [4, 8, 11]
    assert logged(tmp_path) == train(toys.tied_task(), **settings).lines


def test_phase_that_rests_has_it_at_its_last_step_before_each_flush():
    phases = {"phases": {"generator": {"every": "3 steps"}}, "duration": "14 steps", "log": {"every": "4 steps"}}
    lines = train(Gan.task(), **Gan.settings | phases).lines
    assert [*norms_in(lines, "critic/update_norm")] == [4, 8, 12, 14]
    assert [*norms_in(lines, "generator/update_norm")] == [3, 6, 12]


def test_steps_metrics_have_the_same_names_at_every_step():
    assert len({tuple(step.metrics) for step in make_trainer(net_task()).steps()}) == 1


def test_tasks_metric_of_that_name_takes_its_place():
    task = tiny_task(loss=lambda model, _: {"loss": model.weight.sum(), "update_norm": torch.tensor(7.0)})
    assert set(norms_in(train(task).lines).values()) == {7.0}


def test_hooks_value_of_that_name_takes_its_place(tmp_path):
    class Own(samerun.Hook):
        def after_step(self, event):
            event.log("before", 1)
            event.log("update_norm", -event.step)
            event.log("after", 2)

    class OfEvaluation(samerun.Hook):
        def after_eval(self, event):
            event.log("update_norm", 0.5)

    run = train(toys.tied_task(), hooks=[Own()], run_dir=tmp_path, duration="5 steps", log={"every": "2 steps"})
    assert [line.get("update_norm") for line in logged(tmp_path)] == [-1, -2, -3, -4, -5, None]
    assert [line["after"] for line in logged(tmp_path)[:5]] == [2] * 5
    assert_same_run(run, train(toys.tied_task(), hooks=[Own()], duration="5 steps", log={"every": "2 steps"}))
    assert train(toys.tied_task(), hooks=[OfEvaluation()], duration="1 step").lines[-1]["update_norm"] == 0.5
