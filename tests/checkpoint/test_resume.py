import copy
import math
import shutil

import pytest
import torch
from torch import nn

import samerun
from samerun.checkpoint.log_file import LogFile
from samerun.config.changes import differences
from samerun.config.files import as_data
from tests import toys
from tests.checkpoint.cases import checkpoint, contents, fit, manifest, saved_bits, steps_in, trainer_in
from tests.runs import assert_weights, logged, on_layout, train

ACCEPT = {"resume": {"accept_changes": True}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    fit(folder / "whole")
    fit(folder / "half", stop_after="2 steps")
    return folder


@pytest.fixture
def half(runs, tmp_path):
    """A run at step 2 of 4, whose folder has moved since."""
    return shutil.copytree(runs / "half", tmp_path / "half")


def assert_same_folder(run_dir, other):
    assert saved_bits(run_dir) == saved_bits(other)
    assert logged(run_dir) == logged(other)


def test_moved_folder_goes_on(runs, half):
    assert fit(half) == 2
    assert_same_folder(half, runs / "whole")


@pytest.mark.parametrize("layout", ["ddp=3", "zero=2"])
def test_batchnorm_and_ema_resume_bit_for_bit(layout, tmp_path):
    def run():
        fit(tmp_path / "whole", layout=layout)
        return [fit(tmp_path / "broken", layout=layout, stop_after=f"{stop} steps") for stop in (1, 3, 4)]

    assert on_layout(layout, run)[0] == [0, 1, 3]
    assert_same_folder(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize("inside", [".", "checkpoints/step-00000002"])
def test_resume_path_goes_on_elsewhere_and_applies_only_until_there_is_a_checkpoint(inside, runs, tmp_path):
    source = shutil.copytree(runs / ("half" if inside == "." else "whole"), tmp_path / "source")
    before, resume = contents(source), {"path": source / inside}
    assert fit(tmp_path / "new", resume=resume, stop_after="3 steps") == 2
    assert contents(source) == before
    shutil.rmtree(source)
    assert fit(tmp_path / "new", resume=resume) == 3
    assert_same_folder(tmp_path / "new", runs / "whole")


def test_checkpoint_outside_any_run_folder_takes_no_strangers_log(runs, tmp_path):
    shutil.copytree(checkpoint(runs / "half", 2), tmp_path / "downloads/model")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    fit(tmp_path / "new", resume={"path": tmp_path / "downloads/model"})
    assert logged(tmp_path / "new") == logged(runs / "whole")[2:]


def test_resume_path_of_a_finished_run_writes_no_half_of_a_run_folder(runs, tmp_path):
    assert fit(tmp_path, resume={"path": runs / "whole"}) == 4
    assert not any(contents(tmp_path).values())


@pytest.mark.parametrize(("path", "message"), [("absent", "does not exist"), (".", "no checkpoint")])
def test_resume_path_without_a_checkpoint_is_an_error(path, message, tmp_path):
    with pytest.raises(samerun.InputError, match=message):
        trainer_in(None, checkpoint={}, resume={"path": tmp_path / path})


def test_init_path_applies_until_there_is_a_checkpoint(runs, tmp_path):
    settings = {"init": {"path": runs / "whole"}, "stop_after": "1 step"}
    trainer = trainer_in(tmp_path, **settings)
    assert trainer.step == 0
    assert_weights(trainer.weights(), trainer_in(runs / "whole").weights())
    trainer.fit()
    assert_weights(trainer_in(tmp_path, **settings).weights(), trainer.weights())


PLAIN = {"duration": "6 steps", "data": {"shuffle": False}, "optimizer": {"lr": 0.01, "weight_decay": 0.1}}


def plain_half(run_dir):
    """Three steps by samerun and by PyTorch alone, and the samples that are next."""
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel)
    train(task, run_dir=run_dir, stop_after="3 steps", **PLAIN)
    optimizer = torch.optim.AdamW(toys.decay_groups(model, 0.1), 0.01)
    toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 3), optimizer)
    return task, model, optimizer


def test_resume_without_the_optimizer_starts_a_fresh_one_once(tmp_path):
    task, model, _ = plain_half(tmp_path / "old")
    optimizer = torch.optim.AdamW(toys.decay_groups(model, 0.1), 0.01)
    toys.plain_loop(model, list(toys.whole_batches(task.train_data, 12, 6))[3:], optimizer)

    settings = PLAIN | {"run_dir": tmp_path / "new", "resume": {"path": tmp_path / "old", "optimizer": False}}
    train(task, stop_after="4 steps", **settings)
    assert_weights(train(task, **settings).weights, model.state_dict(), 1e-12)


def test_accepted_changes_are_applied_and_recorded(tmp_path):
    task, model, optimizer = plain_half(tmp_path)
    for group in optimizer.param_groups:
        group["lr"] = 0.002
    toys.plain_loop(model, list(toys.whole_batches(task.train_data, 4, 14))[9:], optimizer)

    settings = PLAIN | {"duration": "8 steps", "batch": {"size": 4, "micro": 2}, "run_dir": tmp_path}
    settings["optimizer"] = {"lr": 0.002, "weight_decay": 0.1}
    train(task, stop_after="5 steps", **settings, **ACCEPT)
    assert_weights(train(task, **settings).weights, model.state_dict(), 1e-12)

    changes = ['duration: "6 steps" -> "8 steps"', "batch.size: 12 -> 4", "optimizer.lr: 0.01 -> 0.002"]
    assert [(entry["step"], entry["changes"]) for entry in manifest(tmp_path, 8)["history"]] == [(3, changes), (5, [])]
    assert (tmp_path / "config.yaml").read_text().splitlines()[:3] == [f"# Changed after step 3: {c}" for c in changes]
    assert [line["samples"] for line in logged(tmp_path) if "loss" in line] == [12, 24, 36, 40, 44, 48, 52, 56]


def test_finished_run_goes_on_with_a_longer_duration(runs, tmp_path):
    fit(tmp_path, duration="2 steps")
    assert fit(tmp_path, **ACCEPT) == 2
    assert saved_bits(tmp_path) == saved_bits(runs / "whole")


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"duration": "9 steps"}, 'duration: "4 steps" -> "9 steps"'),
        ({"optimizer": {"lr": 0.001, "weight_decay": 0.1}}, "optimizer.lr: 0.01 -> 0.001"),
        ({"batch": {"size": 8, "micro": 2}}, "batch.size: 6 -> 8"),
        ({"batch": {"size": 6, "micro": 3}}, "batch.micro: 2 -> 3"),
        ({"seed": 5}, "seed: 0 -> 5"),
        ({"ema": None}, "ema.decay: 0.8 -> null"),
        ({"precision": "fp64"}, 'precision: "fp32" -> "fp64"'),
        ({"data": {"shuffle": False}}, "data.shuffle: true -> false"),
        ({"parallel": {"sync_batchnorm": True}}, "parallel.sync_batchnorm: false -> true"),
        ({"task": toys.batchnorm_task(0.2, size=51)}, "train_data: 50 samples -> 51"),
    ],
)
def test_change_is_refused_with_the_difference_until_it_is_accepted(change, shown, half):
    before = contents(half)
    with pytest.raises(samerun.InputError, match="accept_changes") as error:
        fit(half, **change)
    assert str(error.value).splitlines()[1:-1] == [f"  {shown}"]
    assert contents(half) == before
    assert fit(half, **change, **ACCEPT) == 2
    assert manifest(half, steps_in(half)[-1])["history"][-1]["changes"] == [shown]


def test_settings_that_do_not_bear_on_the_result_may_change(runs, half):
    free = {"data": {"workers": 1}, "log": {"every": "1 step"}, "checkpoint": {"keep": 1}, "duration": "4 Step"}
    fit(half, parallel={"activation_checkpointing": True}, **free)
    assert saved_bits(half) == saved_bits(runs / "whole")
    lines = logged(half)
    del lines[2]["update_norm"]  # which is taken every log.every
    assert lines == logged(runs / "whole")


def test_other_model_is_refused_even_if_changes_are_accepted(half):
    task = toys.batchnorm_task(model=lambda: nn.Sequential(nn.Linear(5, 3)))
    with pytest.raises(samerun.InputError, match=r"0\.weight \(\(7, 5\) -> \(3, 5\)\)"):
        fit(half, task, **ACCEPT)


def test_infinite_argument_is_saved_and_resumed(tmp_path):
    optimizer = {"name": "lamb", "args": {"max_grad_norm": math.inf}}
    assert [fit(tmp_path, optimizer=optimizer, stop_after=f"{stop} steps") for stop in (2, 4)] == [0, 2]


def settings_of(**settings):
    return as_data(samerun.Config(duration="1 step", batch={"size": 1}, **settings))


def test_key_that_the_saving_release_lacked_counts_as_its_default():
    current = settings_of(ema={"decay": 0.9999}, optimizer={"groups": [{"match": "*", "weight_decay_scale": 0}]})
    saved = copy.deepcopy(current)
    del saved["clip"], saved["seed"], saved["ema"]["decay"], saved["optimizer"]["groups"][0]["lr_scale"]
    assert differences(saved, current) == {}
    assert differences(saved, current | {"seed": 3}) == {"seed": "seed: 0 -> 3"}


def test_argument_set_to_null_differs_from_one_that_is_not_set():
    current = settings_of(optimizer={"args": {"fused": None}})
    assert [*differences(settings_of(), current).values()] == ["optimizer.args.fused: not set -> null"]


def test_paths_may_each_stay_or_move_with_the_run_folder(tmp_path):
    def settings(run_dir, *files):
        return settings_of(run_dir=run_dir) | {"task": "language-model", "task_args": {"files": list(files)}}

    saved, now = settings("/old/runs/a", "/old/a.txt", "/data/b.txt"), tmp_path / "runs/a"
    assert not differences(saved, settings("/forks/b", f"{tmp_path}/a.txt", "/data/b.txt"), now)
    assert differences(saved, settings(now, f"{tmp_path}/v2/a.txt", "/data/b.txt"), now)
    assert differences(saved, settings(now, "/old/a.txt"), now)


@pytest.mark.parametrize("tail", ["", '{"step": 3}\n', '{"step": 3}\n{"st', '{"step": 2, "va', "\0\0\0\n"])
def test_log_loses_what_follows_the_checkpoint(tail, tmp_path):
    kept = '{"step": 1}\n{"step": 2}\n{"step": 2, "val/loss": 1}\n'
    (file := tmp_path / "metrics.jsonl").write_text(kept + tail)
    LogFile(tmp_path, lambda: None).rewind(2)
    assert file.read_text() == kept
    LogFile(tmp_path, lambda: None).rewind(0)
    assert not file.read_text()
