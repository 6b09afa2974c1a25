"""`history`, `export`, and scoring or predicting with the best checkpoint. The log and the command are the oracles."""

import json
import secrets

import pandas
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import samerun
from samerun.cli.export import export
from samerun.paths import as_path
from tests import toys
from tests.runs import assert_lines, assert_weights, logged, make_trainer, on_layout, train, without_timing

RUN = {"duration": "8 steps", "eval": {"every": "2 steps"}, "log": {"every": "3 steps"}, "ema": {"decay": 0.5}}
# The loss falls, so the highest is an early one.
BEST = {"checkpoint": {"best": {"metric": "val/loss", "mode": "max"}}}
LAYOUTS = [
    "single",
    "fsdp=2",
    *(
        pytest.param(layout, marks=[pytest.mark.slow, pytest.mark.lengthy])
        for layout in ("ddp=2", "zero=2", "tp=2", "pp=2", "deepspeed=2", "ddp=2,fsdp=2")
    ),
]


def task_for(layout):
    return toys.splittable_task() if "pp" in layout else toys.tied_task(randomness=True)


def settings_for(layout):
    return RUN | ({"precision": "bf16"} if "fsdp" in layout or "deepspeed" in layout else {})


def untimed(lines):
    return [without_timing(line) for line in lines]


class Reader(samerun.Hook):
    def __init__(self):
        self.last_steps = []

    def after_step(self, event):
        event.log("added", event.step)
        self.last_steps.append(event.trainer.history()[-1]["step"])


@pytest.mark.parametrize(
    ("layout", "place"), [("single", "disk"), ("single", "object store"), ("single", None), ("fsdp=2", None)]
)
def test_history_is_the_log_up_to_this_step_and_reading_it_changes_nothing(layout, place, tmp_path):
    run_dir = {"disk": tmp_path / "run", "object store": f"memory://{secrets.token_hex(4)}/run", None: None}[place]

    def run():
        trainer = make_trainer(toys.tied_task(), [reader := Reader()], layout=layout, run_dir=run_dir, **RUN)
        return [trainer.history(), *(trainer.history() for _ in trainer.steps()), trainer.history()], reader.last_steps

    (histories, last_steps), *others = on_layout(layout, run)
    assert all(other == (histories, last_steps) for other in others)
    assert last_steps == [*range(1, 9)]
    lines = untimed(histories[-1])
    for step, history in enumerate(histories[:-1]):
        assert untimed(history) == [line for line in lines if line["step"] <= step]
    assert [line.pop("added") for line in lines if "loss" in line] == last_steps
    assert_lines(lines, train(toys.tied_task(), layout, **RUN).lines)
    if run_dir:
        assert histories[-1] == [*map(json.loads, (as_path(run_dir) / "metrics.jsonl").read_text().splitlines())]
    assert pandas.DataFrame(histories[-1]).dropna(subset="val/loss").step.tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize("way", ["resume", "branch", "no folder"])
def test_history_has_the_lines_from_before_a_resume_but_none_past_its_checkpoint(way, tmp_path):
    for step in make_trainer(
        toys.tied_task(), run_dir=tmp_path / "run", checkpoint={"every": "4 steps"}, **RUN
    ).steps():
        if step.number == 7:
            break
    assert logged(tmp_path / "run")[-1]["step"] == 7
    settings = RUN | {"run_dir": {"resume": tmp_path / "run", "branch": tmp_path / "branch", "no folder": None}[way]}
    settings |= {} if way == "resume" else {"resume": {"path": tmp_path / "run"}}
    trainer, expected = make_trainer(toys.tied_task(), **settings), train(toys.tied_task(), **RUN).lines
    assert untimed(trainer.history()) == [line for line in expected if line["step"] <= 4]
    trainer.fit()
    assert untimed(trainer.history()) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_gives_the_weights_of_now_or_what_the_command_gives(layout, tmp_path):
    def run():
        trainer = make_trainer(task_for(layout), layout=layout, run_dir=tmp_path / "run", **settings_for(layout) | BEST)
        for step in trainer.steps():
            if step.number == 2:  # whose save may be in progress
                trainer.export(tmp_path / "early.safetensors", step=2)
            for ema in (False, True) if step.number == 5 else ():
                trainer.export(tmp_path / "now.safetensors", ema=ema)
                assert_weights(load_file(tmp_path / "now.safetensors"), trainer.weights(ema))
        trainer.export(tmp_path / "best.safetensors", best=True, ema=True, dtype="bf16")
        trainer.export(str(tmp_path / "last.safetensors"), dtype=torch.float16)
        with pytest.raises(samerun.InputError, match="Only a Transformers model"):
            trainer.export(tmp_path / "folder")
        return trainer.weights()

    assert_weights(on_layout(layout, run)[0], train(task_for(layout), layout, **settings_for(layout)).weights)
    for name, options in {"best": {"best": True, "ema": True, "dtype": "bf16"}, "last": {"dtype": "fp16"}}.items():
        export(tmp_path / "run", tmp_path / "command.safetensors", **options)
        assert_weights(load_file(tmp_path / f"{name}.safetensors"), load_file(tmp_path / "command.safetensors"))
    early = train(
        task_for(layout), layout, **settings_for(layout), stop_after="2 steps", run_dir=tmp_path / "short"
    ).weights
    assert_weights(load_file(tmp_path / "early.safetensors"), early)


def test_export_replaces_only_its_own_and_refuses_in_the_words_of_python(tmp_path):
    first, second = (make_trainer(toys.tied_task(), seed=seed) for seed in (0, 1))
    for _ in range(2):
        first.export(path := tmp_path / "model.safetensors")
    with pytest.raises(samerun.InputError, match=r"no earlier export of this run.*give overwrite=True\."):
        second.export(path)
    assert_weights(load_file(path), first.weights())
    second.export(path, overwrite=True)
    assert_weights(load_file(path), second.weights())
    saving = make_trainer(toys.tied_task(), run_dir=tmp_path / "run", duration="1 step")
    saving.fit()
    for trainer, arguments, message in [
        (first, {"best": True}, "Set run_dir and checkpoint.best"),
        (first, {"step": 3}, "step=3 needs checkpoints"),
        (first, {"ema": True}, "the run keeps none"),
        (first, {"dtype": "int8"}, "Give 'bf16'"),
        (first, {"dtype": torch.int8}, "Give 'bf16'"),
        (first, {"adapter": True}, "^adapter=True writes a folder"),
        (first, {"path": "memory://bucket/model.safetensors"}, "takes a local path"),
        (saving, {"best": True}, "best=True needs checkpoint.best"),
        (saving, {"best": True, "step": 1}, "either"),
        (saving, {"step": 3}, "no checkpoint of step 3. It has 1"),
    ]:
        with pytest.raises(samerun.InputError, match=message):
            trainer.export(**{"path": tmp_path / "other.safetensors"} | arguments)


def fail(model, batch):
    raise KeyError("mine")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_best_scores_as_it_was_logged_and_training_goes_on_unchanged(layout, tmp_path):
    def run():
        trainer = make_trainer(task_for(layout), layout=layout, run_dir=tmp_path / "run", **settings_for(layout) | BEST)
        for step in trainer.steps():
            if step.number in (2, 5, 7):
                best = max((line for line in trainer.history() if "val/loss" in line), key=lambda one: one["val/loss"])
                assert {"step": best["step"]} | trainer.evaluate(best=True) == best
        assert best["step"] < 6
        return trainer.weights(), trainer.weights(ema=True), untimed(trainer.history())

    expected = train(task_for(layout), layout, **settings_for(layout))
    for weights, ema, lines in on_layout(layout, run):
        assert_weights(weights, expected.weights)
        assert_weights(ema, expected.ema)
        assert_lines(lines, expected.lines)


class Stateful(nn.Linear):
    """Its output depends on each kind of state that a checkpoint has."""

    def __init__(self):
        super().__init__(5, 3)
        self.calls, self.late, self.extra = 0, 0.0, 0.0
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, points):
        if self.training:
            self.calls, self.extra = self.calls + 1, self.extra + 0.01
            self.late += 0.1 * (self.calls > 4)
            self.seen = torch.cat([self.seen, points.mean()[None]])
        return super().forward(points) * (1 + 0.01 * self.calls + self.late + self.extra + self.seen.sum() / 10)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_best_brings_all_of_the_models_state_and_predict_takes_another_collator(tmp_path):
    task = samerun.Task(
        model=Stateful, train_data=toys.points(24), val_data=toys.points(12, 1), criterion=nn.CrossEntropyLoss()
    )
    settings = RUN | {"batch": {"size": 12}}
    rows = [[number / 4] * 5 for number in range(14)]

    def outputs(trainer, **options):
        return torch.cat(trainer.predict(rows, lambda model, batch: model(batch), collate=torch.tensor, **options))

    class FirstIsBest(samerun.Hook):
        def after_eval(self, event):
            event.log("val/age", event.step)

    best = {"best": {"metric": "val/age", "mode": "min"}}
    trainer = make_trainer(task, [FirstIsBest()], run_dir=tmp_path / "run", checkpoint=best, **settings)
    for step in trainer.steps():
        if step.number == 2:
            early = [outputs(trainer, ema=ema) for ema in (False, True)]
        if step.number == 7:
            assert all(torch.equal(outputs(trainer, best=True, ema=ema), early[ema]) for ema in (False, True))
            assert not torch.equal(outputs(trainer), early[0])
            with pytest.raises(KeyError, match="mine"):
                trainer.predict(rows, fail, best=True)
    expected = train(task, **settings)
    assert_weights(trainer.weights(), expected.weights)
    assert_weights(trainer.weights(ema=True), expected.ema)


def test_best_follows_a_setting_that_is_corrected_on_a_finished_run(tmp_path, capsys):
    def trainer_by(**best):
        checkpoint = {"keep_every": "2 steps", "best": best}
        return samerun.Trainer(toys.tied_task(), samerun.Config(**settings, checkpoint=checkpoint))

    settings = RUN | {"run_dir": tmp_path, "batch": {"size": 4}, "optimizer": {"lr": 0.03}}
    trainer_by(metric="val/loss", mode="max").fit()
    losses = {line["val/loss"]: line["step"] for line in logged(tmp_path) if "val/loss" in line}
    (trainer := trainer_by(metric="val/loss", mode="min")).fit()
    assert trainer.evaluate(best=True)["val/loss"] == min(losses)
    said, step = " ".join(capsys.readouterr().out.split()), losses[min(losses)]
    assert said.endswith(
        f"step-{step:08}. No step was saved under that setting, so give commands --step {step}, not --best."
    )
    with pytest.raises(samerun.InputError, match="0 checkpoints with a value of val/other_loss"):
        trainer_by(metric="val/other_loss").evaluate(best=True)
    settings["seed"] = 1
    with pytest.raises(samerun.InputError, match="end at step 8, so accepting this would train nothing"):
        trainer_by(metric="val/loss")


def test_predict_takes_ema_as_its_third_argument():
    (trainer := make_trainer(task := toys.tied_task(), **RUN)).fit()
    results = [trainer.predict(task.val_data, lambda model, batch: model(batch[0]), flag)[0] for flag in (False, True)]
    assert torch.equal(results[1], trainer.predict(task.val_data, lambda model, batch: model(batch[0]), ema=True)[0])
    assert not torch.equal(*results)
