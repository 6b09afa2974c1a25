"""What befalls a run's folder and its loss while it trains."""

import itertools
import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import samerun
from samerun.checkpoint.store import Store
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from tests import toys
from tests.checkpoint.cases import assert_same_folder, contents, fit, state_of, steps_in, trainer_in
from tests.checkpoint.test_saving import before_each_write
from tests.commands import Command
from tests.engine import staged
from tests.ranks import Job
from tests.runs import logged, make_trainer


@pytest.mark.parametrize("every", ["log", "checkpoint"])
@pytest.mark.parametrize("is_taken", [True, False], ids=["taken by another", "deleted"])
def test_run_whose_folder_is_deleted_stops_and_says_why(is_taken, every, tmp_path):
    loop = trainer_in(run_dir := tmp_path / "run", **{"checkpoint": {}, every: {"every": "3 steps"}}).steps()
    next(loop)
    shutil.rmtree(run_dir)
    if is_taken:
        fit(run_dir, seed=1)
    before = contents(tmp_path)
    with pytest.raises(samerun.CheckpointError, match="taken over by another" if is_taken else "deleted or moved"):
        list(loop)
    assert contents(tmp_path) == before
    assert run_dir.exists() == is_taken


def test_run_whose_lock_file_is_purged_goes_on_and_keeps_others_out(tmp_path):
    for step in trainer_in(tmp_path, log={"every": "1 step"}).steps():
        if step.number == 1:
            (tmp_path / ".samerun.lock").unlink()
        if step.number == 2:
            with pytest.raises(samerun.InputError, match="using right now"):
                fit(tmp_path)
    assert steps_in(tmp_path) == [2, 4]


def without_checkpoints(run_dir):
    shutil.rmtree(run_dir / "checkpoints")


def indented(run_dir):
    (run_dir / "metrics.jsonl").write_text("".join(json.dumps(line, indent=2) + "\n" for line in logged(run_dir)))


def as_array(run_dir):
    (run_dir / "metrics.jsonl").write_text(json.dumps(logged(run_dir)))


@pytest.mark.parametrize("accident", [without_checkpoints, indented, as_array])
def test_log_that_cannot_go_on_is_set_aside(accident, tmp_path, caplog):
    fit(tmp_path, stop_after="2 steps")
    accident(tmp_path)
    before = (tmp_path / "metrics.jsonl").read_bytes()
    start = fit(tmp_path)
    assert (tmp_path / "metrics.old-1.jsonl").read_bytes() == before
    assert "set aside as metrics.old-1.jsonl" in caplog.text
    assert [line["step"] for line in logged(tmp_path)] == [*range(start + 1, 5), 4]


@pytest.mark.parametrize("name", ["run/checkpoints", "run"])
def test_dangling_link_is_refused(name, tmp_path):
    fit(tmp_path / "run", stop_after="2 steps")
    (tmp_path / name).rename(tmp_path / "unmounted")
    (tmp_path / name).symlink_to(tmp_path / "scratch")
    before = contents(tmp_path)
    with pytest.raises(samerun.InputError, match=r"link to .*scratch, which does not exist"):
        fit(tmp_path / "run")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_eval_and_export_succeed_while_training_deletes_checkpoints(tmp_path, capsys):
    stage, seen = staged.Stage(tmp_path), set()
    overrides = "duration=1M steps", "checkpoint={every: 1 step, keep: 2}", "eval.every=1 step"
    with Command("train", stage.config, *overrides) as command:
        command.wait_until(lambda: len(Store(stage.run_dir).steps()) > 1)
        for number in range(60):
            export(stage.run_dir, tmp_path / "out.safetensors", average=[None, 2][number % 2])
            seen.add(load_file(tmp_path / "out.safetensors")["norm.weight"].sum().item())
        capsys.readouterr()
        for _ in range(6):
            evaluate(stage.run_dir)
    assert len(seen) > 2
    lines = {line["step"]: line for line in logged(stage.run_dir) if "val/loss" in line}
    for line in map(json.loads, capsys.readouterr().out.splitlines()[:6]):
        assert line == pytest.approx(lines[line["step"]], abs=1e-12)


def test_loss_that_blows_up_is_named_and_the_checkpoint_before_it_is_kept(tmp_path, caplog):
    def loss(model, batch):
        return model(batch[0]).square().mean()

    def scheduler(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 if t < 6 else 1000)

    task = samerun.Task(model=lambda: nn.Linear(5, 3), train_data=toys.points(50), loss=loss, scheduler=scheduler)
    settings = {"optimizer": {"name": "sgd", "lr": 0.01}, "checkpoint": {"every": "2 steps", "keep": 1}}
    for last in 12, 20:
        make_trainer(task, run_dir=tmp_path, stop_after=f"{last} steps", **settings).fit()
    losses = [line["loss"] for line in logged(tmp_path)]
    assert max(losses[:7]) < 1 and losses[-1] > 3e8
    assert "The loss has blown up" in caplog.text
    assert steps_in(tmp_path) == [6, 20]


def test_divergence_saves_its_step_and_keeps_the_earlier_ones(tmp_path):
    def loss(model, batch):
        return model(batch[0]).square().mean() * (1 if samerun.current().step < 3 else torch.nan)

    task = toys.batchnorm_task(loss=loss, criterion=None)
    with pytest.raises(samerun.TrainingError, match="not finite"):
        fit(tmp_path, task, max_skipped=2, checkpoint={"every": "2 steps", "keep": 1})
    assert steps_in(tmp_path) == [2, 4]
    assert all(tensor.isfinite().all() for name, tensor in state_of(tmp_path).items() if name.startswith("weights/"))


@pytest.mark.lengthy
def test_step_that_is_saved_again_survives_a_kill_at_each_write(tmp_path):
    class Failing(samerun.Hook):
        def after_eval(self, event):
            raise ZeroDivisionError

    def die_at_write(run_dir, fatal):
        writes = itertools.count()
        before_each_write(lambda _: next(writes) == fatal and os.kill(os.getpid(), signal.SIGKILL))
        fit(run_dir, checkpoint={})

    fit(tmp_path / "unbroken")
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "owing", hooks=[Failing()], checkpoint={})
    for fatal in itertools.count(0, 2):
        job = Job(1, die_at_write, run_dir := shutil.copytree(tmp_path / "owing", tmp_path / str(fatal)), fatal)
        job.outcomes()
        assert fit(run_dir) == 4
        assert_same_folder(run_dir, tmp_path / "unbroken")
        if job.processes[0].exitcode != -signal.SIGKILL:
            break
    assert fatal >= 10
