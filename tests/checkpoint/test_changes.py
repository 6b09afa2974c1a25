"""Resumes with other data, another batch size or a longer duration."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samerun
from samerun.config.duration import Clock
from samerun.tasks import image_classifier, language_model
from tests import toys
from tests.checkpoint.cases import SETTINGS, fit
from tests.runs import logged


def test_corpus_of_the_same_length_is_a_change_and_the_same_text_saved_anew_is_none(tmp_path):
    def resume(text, step, encoding="utf-8", **more):
        (tmp_path / "text.txt").write_text(text * 50, encoding)
        task = language_model.make_task(data=tmp_path / "text.txt", context=8, width=8, depth=1, heads=1)
        return fit(tmp_path / "run", task, stop_after=f"{step} steps", **more)

    resume("one text ", 1)
    assert resume("one text ", 2, "utf-16") == 1
    with pytest.raises(samerun.InputError, match=r"train_data: tokens \w+ .*-> tokens"):
        resume("two text ", 3)
    assert resume("two text ", 3, resume={"accept_changes": ["train_data"]}) == 2
    assert resume("two text ", 4) == 3


def test_renamed_class_is_a_change_and_a_moved_folder_is_none(tmp_path):
    def resume(folder, step):
        task = image_classifier.make_task(data=folder, model="test_vit", image_size=16, val_share=0)
        return fit(tmp_path / "run", task, stop_after=f"{step} steps")

    for name in "cat", "dog":
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (16, 16), (number, 0, 0)).save(tmp_path / "data" / name / f"{number}.png")
    resume(tmp_path / "data", 1)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert resume(moved, 2) == 1
    (moved / "cat").rename(moved / "lion")
    with pytest.raises(samerun.InputError, match="classes: number 0 was cat and is dog"):
        resume(moved, 3)


def test_list_accepts_only_its_keys_and_their_sections(tmp_path):
    fit(tmp_path)
    changes = {"duration": "6 steps", "optimizer": {"lr": 0.5, "weight_decay": 0.1}}
    with pytest.raises(samerun.InputError, match=r"optimizer.lr: 0.01 -> 0.5\n.*\[duration,optimizer.lr\]") as error:
        fit(tmp_path, resume={"accept_changes": ["duration", "optimizer.weight_decay"]}, **changes)
    assert "duration:" not in str(error.value)
    assert fit(tmp_path, resume={"accept_changes": ["duration", "optimizer"]}, **changes) == 4


@pytest.mark.parametrize("is_fork", [False, True])
def test_run_whose_batch_doubles_half_way_trains_on_all_its_tokens(is_fork, tmp_path):
    def go_on(run_dir, size, **more):
        schedule = {"name": "linear", "warmup": "1024 tokens"}
        task = toys.batchnorm_task(tokens_per_sample=64)
        return fit(run_dir, task, duration="4096 tokens", batch={"size": size, "micro": 2}, schedule=schedule, **more)

    go_on(tmp_path / "run", 4, stop_after="2048 tokens")
    run_dir, source = (tmp_path / "fork", {"path": tmp_path / "run"}) if is_fork else (tmp_path / "run", {})
    assert go_on(run_dir, 8, stop_after="3072 tokens", resume={"accept_changes": ["batch"], **source}) == 8
    assert go_on(run_dir, 8) == 10
    lines = [line for line in logged(run_dir) if "loss" in line]
    assert [line["samples"] for line in lines] == [*range(4, 33, 4), 40, 48, 56, 64]
    assert all(0 < later["lr"] < earlier["lr"] for earlier, later in pairwise(lines[4:]))


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), max_size=3), st.integers(1, 9), st.integers(1, 300))
def test_a_number_of_samples_is_the_first_step_that_has_consumed_them(stretches, size, samples):
    sizes, changes = [], []
    for steps, earlier_size in stretches:
        sizes += [earlier_size] * steps
        changes.append((len(sizes), sum(sizes)))
    sizes += [size] * samples
    step = Clock(f"{samples} samples", "1 step", size, None, None, tuple(changes)).total_steps
    assert sum(sizes[: step - 1]) < samples <= sum(sizes[:step])


def test_extending_a_finished_run_shows_the_jump_of_the_lr(tmp_path, capsys):
    for duration in "4 steps", "400 steps":
        more = {"duration": duration, "stop_after": "5 steps", "resume": {"accept_changes": True}}
        config = samerun.Config(run_dir=tmp_path, schedule={"name": "cosine"}, **SETTINGS | more)
        samerun.Trainer(toys.batchnorm_task(), config).fit()
    before, after = [line["lr"] for line in logged(tmp_path) if "lr" in line][3:]
    assert f"lr jumps from {before:.3g} at step 4 to {after:.3g}" in capsys.readouterr().out
