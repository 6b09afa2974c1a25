"""A frozen tensor is stored once for a run."""

import shutil

import pytest
import torch
from torch import nn

import samerun
from samerun.cli.export import export
from tests import toys
from tests.checkpoint.cases import assert_same_folder, checkpoint, entries, fit, state_of, trainer_in
from tests.checkpoint.test_damage import delete, flip
from tests.runs import assert_weights, on_layout

FROZEN = {"optimizer": {"lr": 0.01, "freeze": ["0.*"]}}


def bytes_on_disk(folder):
    return sum({(s := path.stat()).st_ino: s.st_size for path in folder.rglob("*") if path.is_file()}.values())


def frozen_files(run_dir):
    return sorted(run_dir.glob("checkpoints/step-*/frozen-*"))


def lora_task():
    from peft import LoraConfig, get_peft_model

    def model():
        base = nn.Sequential(nn.Linear(5, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))
        return get_peft_model(base, LoraConfig(r=16, target_modules=["1"]))

    return toys.batchnorm_task(model=model)


@pytest.mark.parametrize("layout", ["single", "fsdp=2"])
def test_second_checkpoint_of_a_lora_run_adds_only_what_trains(layout, tmp_path):
    def size_after(step):
        on_layout(layout, lambda: fit(tmp_path, lora_task(), layout=layout, ema=None, stop_after=f"{step} steps"))
        return bytes_on_disk(tmp_path / "checkpoints")

    first, trainable_state = size_after(2), 3 * 4 * 2 * 16 * 1024
    assert first > 4 * 1024**2
    assert trainable_state < size_after(4) - first < 1.2 * trainable_state


def test_checkpoint_is_whole_by_itself_and_outlives_the_one_that_wrote_the_file(tmp_path):
    trainer = trainer_in(tmp_path / "run", checkpoint={"every": "1 step", "keep": 1}, **FROZEN)
    trainer.fit()
    assert entries(tmp_path / "run") == ["step-00000004"]
    alone = shutil.copytree(checkpoint(tmp_path / "run", 4), tmp_path / "alone")
    shutil.rmtree(tmp_path / "run")
    assert_weights(trainer_in(None, checkpoint={}, init={"path": alone}, seed=3).weights(), trainer.weights())


def test_frozen_tensor_that_a_hook_changes_is_stored_again(tmp_path):
    class Edit(samerun.Hook):
        def after_step(self, event):
            if event.step == 3:
                event.model[0].weight.data.fill_(7)

    fit(tmp_path, hooks=[Edit()], **FROZEN)
    assert len({path.name for path in frozen_files(tmp_path)}) == 2
    assert state_of(tmp_path)["weights/0.weight"].eq(7).all()


@pytest.mark.parametrize("damage", [flip, delete])
@pytest.mark.parametrize("layouts", [("single", "fsdp=2"), ("fsdp=2", "single")], ids=" to ".join)
@pytest.mark.slow
def test_damage_to_the_one_copy_is_repaired_from_the_starting_weights(damage, layouts, tmp_path):
    fit(tmp_path / "base", seed=9)
    settings = FROZEN | {"precision": "fp64", "duration": "6 steps", "init": {"path": tmp_path / "base"}}
    runs = tmp_path / "run", tmp_path / "undamaged"
    on_layout(layouts[0], lambda: [fit(run, layout=layouts[0], stop_after="4 steps", **settings) for run in runs])
    for path in {path.stat().st_ino: path for path in frozen_files(tmp_path / "run")}.values():
        damage(path)
    if damage is flip:
        with pytest.raises(samerun.CheckpointError, match="Run the training command again"):
            export(tmp_path / "run", tmp_path / "out.safetensors")
    assert on_layout(layouts[1], lambda: [fit(run, layout=layouts[1], **settings) for run in runs])[0] == [4, 4]
    assert_same_folder(*runs)


def test_damage_is_not_repaired_from_other_weights_and_does_not_spread(tmp_path):
    for step in (trainer := trainer_in(tmp_path, hooks=[Waiting()], **FROZEN)).steps():
        if step.number == 3:
            flip(frozen_files(tmp_path)[0])
    assert torch.equal(state_of(tmp_path)["weights/0.weight"], trainer.weights()["0.weight"])
    flip(frozen_files(tmp_path)[1])
    with pytest.raises(samerun.CheckpointError, match="No checkpoint"):
        fit(tmp_path, seed=1, resume={"accept_changes": True}, **FROZEN)


class Waiting(samerun.Hook):
    def after_save(self, event): ...
