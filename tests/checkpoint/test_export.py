"""`samerun export` and `samerun eval`, which choose checkpoints alike."""

import io
import json
import shutil
from contextlib import redirect_stdout

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import samerun
from samerun.cli.evaluate import evaluate
from samerun.cli.export import export
from samerun.cli.train import train as train_command
from samerun.cli.train import train_from
from samerun.config.files import ConfigSource
from tests import toys
from tests.checkpoint.cases import checkpoint, contents, fit, steps_in, trainer_in
from tests.runs import assert_weights, logged, on_layout, train

TASK = """
from pathlib import Path
from tests import toys

def make(size_file: Path):
    print("This must not spoil the JSON.")
    return toys.batchnorm_task(size=int(size_file.read_text()))
"""
CONFIG = """
task: task.py:make
task_args: {size_file: size.txt}
duration: 4 steps
batch: {size: 6, micro: 3}
optimizer: {lr: 0.3, freeze: ["0.weight"]}
precision: fp64
ema: {decay: 0.5}
eval: {every: 1 step}
checkpoint: {every: 1 step, keep: 4, best: {metric: val/loss, keep: 2}}
"""


def make_project(folder):
    folder.mkdir(exist_ok=True)
    for name, text in {"task.py": TASK, "train.yaml": CONFIG, "size.txt": "50"}.items():
        (folder / name).write_text(text)
    return folder / "train.yaml"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run folder, each step's weights and EMA as they were in memory, and the steps from best to worst."""
    config, states = make_project(tmp_path_factory.mktemp("project")), {}

    def note(trainer):
        states[trainer.step] = {ema: trainer.weights(ema) for ema in (False, True)}

    for step in range(1, 5):
        train_from(ConfigSource(config, [f"stop_after={step} steps"]), then=note)
    run = config.parent / "runs/train"
    scores = {line["step"]: line["val/loss"] for line in logged(run) if "val/loss" in line}
    order = sorted(scores, key=scores.get)
    assert order[0] != 4
    return run, states, order


def mean(states):
    return {
        name: torch.stack([state[name] for state in states]).mean(0) if first.is_floating_point() else first
        for name, first in states[0].items()
    }


def plain_loss(weights):
    model = toys.batchnorm_model().double().eval()
    model.load_state_dict(weights)
    inputs, targets = toys.points(11, seed=1).tensors
    return pytest.approx(functional.cross_entropy(model(inputs.double()), targets).item(), abs=1e-12, rel=0)


def evaluated(run, **options):
    with redirect_stdout(io.StringIO()) as out:
        evaluate(run, **options)
    return out.getvalue() and json.loads(out.getvalue())


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("choice", [{}, {"best": True}, {"step": 3}, {"average": 2}], ids=str)
def test_export_and_eval_give_the_chosen_weights(trained, choice, ema, tmp_path):
    run, states, order = trained
    steps = {"": [4], "best": order[:1], "step": [3], "average": order[:2]}["".join(choice)]
    weights, average = (mean([states[step][kind] for step in steps]) for kind in (False, True))
    before = contents(run)

    export(run, tmp_path / "new/out.safetensors", ema=ema, **choice)

    assert_weights(load_file(tmp_path / "new/out.safetensors"), average if ema else weights)
    expected = {"step": steps if steps[1:] else steps[0], "val_ema/loss": plain_loss(average)}
    assert evaluated(run, ema=ema, **choice) == expected | ({} if ema else {"val/loss": plain_loss(weights)})
    assert contents(run) == before


def test_eval_on_another_layout_prints_once(trained):
    first, other = on_layout("zero=2", lambda: evaluated(trained[0], average=2, layout="zero=2"))
    expected = evaluated(trained[0], average=2)
    assert (first.pop("step"), other) == (expected.pop("step"), "")
    assert first == pytest.approx(expected, abs=1e-12, rel=0)


def test_average_without_a_best_takes_the_newest(tmp_path):
    trainer = trainer_in(tmp_path / "run", precision="fp64", checkpoint={"every": "1 step"}, ema=None)
    states = [trainer.weights() for _ in trainer.steps()]
    export(tmp_path / "run", out := tmp_path / "out.safetensors", average=3)
    assert_weights(load_file(out), mean(states[:0:-1]), 1e-15)

    for options, message in [({"best": True}, "needs checkpoint.best"), ({"ema": True}, "has no EMA")]:
        with pytest.raises(samerun.InputError, match=message):
            export(tmp_path / "run", out, **options)
    with pytest.raises(samerun.InputError, match="started from Python"):
        evaluate(tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 7}, "no checkpoint of step 7. It has 1, 2, 3, 4"),
        ({"average": 5}, "has 4 checkpoints with a value of val/loss, but 5"),
        ({"best": True, "step": 1}, "only one of"),
    ],
)
def test_choice_that_cannot_be_met_is_refused(trained, options, message, tmp_path):
    with pytest.raises(samerun.InputError, match=message):
        export(trained[0], tmp_path / "out.safetensors", **options)
    with pytest.raises(samerun.InputError, match=message):
        evaluate(trained[0], **options)
    assert not contents(tmp_path)


def test_export_never_writes_into_a_checkpoint(trained):
    with pytest.raises(samerun.InputError, match="inside a checkpoint"):
        export(trained[0], checkpoint(trained[0], 4) / "weights-00000.safetensors")


def test_damage_is_never_exported_or_passed_over_in_silence(trained, tmp_path, caplog):
    run, states, order = trained
    run, out = shutil.copytree(run, tmp_path / "run"), tmp_path / "out.safetensors"
    (checkpoint(run, 4) / "weights-00000.safetensors").write_bytes(b"")
    with pytest.raises(samerun.CheckpointError, match="step-00000004 is damaged"):
        export(run, out, step=4)
    export(run, out)
    assert_weights(load_file(out), states[3][False])
    assert "step-00000004 is damaged" in caplog.text
    assert steps_in(run) == [1, 2, 3, 4]

    (checkpoint(run, order[0]) / "manifest.json").unlink()
    export(run, out, best=True)
    assert f"step-0000000{order[0]} is damaged" in caplog.text


@pytest.mark.parametrize("what", ["project", "run folder", "project, and the run goes on elsewhere"])
def test_moved_run_is_evaluated_and_resumed(trained, what, tmp_path):
    train_command(config := make_project(tmp_path / "old"), ["stop_after=2 steps"])
    if what == "run folder":
        run = (tmp_path / "old/runs/train").rename(tmp_path / "moved")
        overrides = [f"run_dir={run}"]
    else:
        config = (tmp_path / "old").rename(tmp_path / "new") / "train.yaml"
        run, overrides = config.parent / "runs/train", []
    assert evaluated(run) == evaluated(trained[0], step=2)
    if what.endswith("elsewhere"):
        overrides = [f"resume.path={run}", f"run_dir={(run := tmp_path / 'fork')}"]
    train_command(config, overrides)
    assert logged(run) == logged(trained[0])


def test_other_file_among_the_tasks_arguments_is_a_change(tmp_path):
    train_command(config := make_project(tmp_path), ["stop_after=1 step"])
    other = shutil.copy(tmp_path / "size.txt", tmp_path / "other.txt")
    with pytest.raises(samerun.InputError, match=r"task_args.size_file: .*size.txt.* -> .*other.txt"):
        train_command(config, [f"task_args.size_file={other}"])


def test_export_of_a_wrapped_model_loads_strictly_and_stays_tied(tmp_path):
    def run():
        settings = {"compile": True, "parallel": {"activation_checkpointing": True}, "duration": "2 steps"}
        # The compiler's wrappers are what renames things. Its kernels take long, and are tested elsewhere.
        with torch.compiler.set_stance("force_eager"):
            trainer = trainer_in(tmp_path / "run", toys.tied_task(), layout="ddp=2", **settings)
            trainer.fit()
        return trainer.weights()

    weights, model = on_layout("ddp=2", run)[0], toys.TiedModel()
    export(tmp_path / "run", tmp_path / "out.safetensors")
    model.load_state_dict(tensors := load_file(tmp_path / "out.safetensors"), strict=True)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(tensors["head.weight"], tensors["embedding.weight"])
    assert_weights(model.state_dict(), weights)


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) / self.calls

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def test_extra_state_is_resumed_and_exported(tmp_path):
    task, model = toys.batchnorm_task(model=lambda: nn.Sequential(Counting(5, 3))), nn.Sequential(Counting(5, 3))
    fit(tmp_path / "run", task, stop_after="2 steps")
    fit(tmp_path / "run", task)
    export(tmp_path / "run", tmp_path / "out.safetensors")
    model.load_state_dict(load_file(tmp_path / "out.safetensors"), strict=True)
    assert model[0].calls == 4 * 3


def test_the_model_that_is_scored_is_the_one_that_is_saved(tmp_path):
    """BatchNorm's statistics differ between the ranks within a step."""
    run = train(toys.batchnorm_task(), "ddp=3", run_dir=tmp_path / "run", duration="3 steps")
    export(tmp_path / "run", tmp_path / "out.safetensors")
    assert run.lines[-1]["val/loss"] == plain_loss(load_file(tmp_path / "out.safetensors"))


def test_an_export_replaces_only_its_own_unless_it_is_told_to(trained, tmp_path):
    run, states, _ = trained
    export(run, out := tmp_path / "out.safetensors", step=1)
    export(run, out, step=2)
    assert_weights(load_file(out), states[2][False])

    fit(tmp_path / "tuned", init={"path": out}, precision="fp64")
    (notes := tmp_path / "notes.safetensors").write_text("mine")
    for taken in out, notes:
        before = taken.read_bytes()
        with pytest.raises(samerun.InputError, match=r"no earlier export of this run\. .* give --overwrite"):
            export(tmp_path / "tuned", taken)
        assert taken.read_bytes() == before
        export(run, taken, step=3, overwrite=True)
        assert_weights(load_file(taken), states[3][False])
