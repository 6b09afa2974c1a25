"""A run knows what it is made from: other data or another model is refused by whatever reads a checkpoint."""

import json
import os
import sys

import PIL
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset, random_split

import samerun
from samerun.cli.evaluate import evaluate
from samerun.cli.report import report
from samerun.cli.train import train as train_command
from tests import toys
from tests.checkpoint.cases import fit, manifest, steps_in
from tests.ranks import on_kept_ranks
from tests.runs import make_trainer


class Opaque(Dataset):
    """It shows nothing but its samples, which it augments."""

    def __init__(self, inner):
        self._read, self._length = inner.__getitem__, len(inner)

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        inputs, target = self._read(index)
        return inputs + torch.randn(5) / 10, target


def fold(number):
    return Subset(toys.points(50), [index for index in range(50) if index % 5 != number])


def with_one_label(label):
    inputs, targets = toys.points(5000).tensors
    targets[4321] = label
    return TensorDataset(inputs, targets)


def with_y(label):
    data = Opaque(toys.points(5000))
    data.y = with_one_label(label).tensors[1].numpy()
    return data


def split(seed):
    return random_split(toys.points(50), [40, 10], torch.Generator().manual_seed(seed))[0]


@pytest.mark.parametrize("data", [fold, split, with_one_label, with_y, lambda number: Opaque(fold(number))])
def test_other_data_of_the_same_length_is_refused(tmp_path, data):
    def launch(number, run_dir=tmp_path / "run", **settings):
        return fit(run_dir, toys.batchnorm_task(train_data=data(number)), **settings)

    launch(0, stop_after="1 step")
    assert launch(0, stop_after="2 steps") == 1
    with pytest.raises(samerun.InputError, match=r"train_data: as many samples, but other ones.*\n.*\[train_data\]"):
        launch(1)
    assert launch(1, tmp_path / "another") == 0
    assert launch(1, resume={"accept_changes": ["train_data"]}) == 2


def test_ranks_with_other_data_are_refused_until_they_seed_their_split():
    def start(is_seeded):
        task = toys.batchnorm_task(train_data=split(0 if is_seeded else int(os.environ["RANK"])))
        try:
            return make_trainer(task, layout="ddp=2").step
        except samerun.InputError as error:
            return str(error)

    for outcome in on_kept_ranks(2, lambda: start(False)):
        assert outcome.startswith("Rank 1 has not built the run that rank 0 has:\n  train_data: as many samples")
    assert on_kept_ranks(2, lambda: start(True)) == [0, 0]


def test_scores_on_other_validation_data_do_not_compete(tmp_path):
    def launch(val_data, stop):
        checkpoint = {"every": "1 step", "keep": 1, "best": {"metric": "val/loss"}}
        settings = {"duration": "6 steps", "eval": {"every": "1 step"}, "checkpoint": checkpoint}
        fit(tmp_path, toys.batchnorm_task(val_data=val_data), stop_after=f"{stop} steps", **settings)
        return {step: manifest(tmp_path, step)["scores"]["val/loss"] for step in steps_in(tmp_path)}

    inputs, targets = toys.points(11, seed=1).tensors
    before = launch(TensorDataset(inputs, targets), 3)
    after = launch(TensorDataset(inputs * 30, (targets + 1) % 3), 6)
    old_best = min(before, key=before.get)
    assert after.pop(old_best) == before[old_best] < min(after.values())
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    new = {line["step"]: line["val/loss"] for line in lines if "val/loss" in line and line["step"] > 3}
    assert min(new, key=new.get) != 6
    assert after.keys() == {min(new, key=new.get), 6}


def test_new_shares_take_each_source_on_and_new_data_starts_at_its_start(tmp_path):
    seen = []

    def loss(model, batch):
        if torch.is_grad_enabled():
            seen.extend(batch.tolist())
        return samerun.Mean(model(batch.double()[:, None] / 100).square().sum(), len(batch))

    def launch(data, stop):
        task = samerun.Task(model=lambda: nn.Linear(1, 1), train_data=data, loss=loss)
        settings = {"batch": {"size": 8}, "duration": "40 steps", "resume": {"accept_changes": ["train_data"]}}
        make_trainer(task, run_dir=tmp_path, stop_after=f"{stop} steps", **settings).fit()

    web, code, cool_down = (list(range(start, start + size)) for start, size in [(0, 60), (100, 60), (200, 80)])
    launch(samerun.Mixture({"web": (web, 3), "code": (code, 1)}), 5)
    launch(samerun.Mixture({"web": (web, 1), "code": (code, 1)}), 19)
    assert sorted([sample for sample in seen if sample < 100][:60]) == web
    assert sorted([sample for sample in seen if sample >= 100][:60]) == code
    seen.clear()
    launch(cool_down, 29)
    assert sorted(seen) == cool_down


TASK = """
from pathlib import Path
from torch import nn
from tests import toys

def make(seed_file: Path):
    data = toys.points(20, int(seed_file.read_text()))
    data.classes = ["cat", "dog", "eel"]
    model = lambda: nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 3))
    return toys.batchnorm_task(model=model, train_data=data)
"""
CONFIG = "task: task.py:make\ntask_args: {seed_file: seed.txt}\nduration: 2 steps\nbatch: {size: 4}\n"


@pytest.fixture
def project(tmp_path):
    for name, text in {"task.py": TASK, "train.yaml": CONFIG, "seed.txt": "0"}.items():
        (tmp_path / name).write_text(text)
    train_command(tmp_path / "train.yaml", ["stop_after=1 step"])
    return tmp_path


def edit(project, old, new):
    (path := project / "task.py").write_text(TASK.replace(old, new))
    for name, module in list(sys.modules.items()):  # as a new process would have none
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("old", "new", "key", "line"),
    [
        ("Tanh()", "Sigmoid()", "model", r"model: 1 \(Tanh.* -> Sigmoid"),
        ("Dropout(0.1)", "Dropout(0.25)", "model", r"p=0.1.* -> .*p=0.25"),
        ('"cat", "dog"', '"dog", "cats"', "classes", "classes: number 0 was cat and is dog"),
    ],
)
def test_an_edited_task_is_refused_by_eval_and_by_a_resume(project, old, new, key, line, capsys):
    edit(project, old, new)
    accept = [f"resume.accept_changes=[{key}]"]
    with pytest.raises(samerun.InputError, match=rf"{line}.*\n.*accept_changes=\[{key}\]"):
        evaluate(project / "runs/train")
    capsys.readouterr()
    evaluate(project / "runs/train", accept)
    assert "val/loss" in json.loads(capsys.readouterr().out)
    with pytest.raises(samerun.InputError, match=rf"{line}.*\n.*\[{key}\]"):
        train_command(project / "train.yaml")
    train_command(project / "train.yaml", accept)
    assert steps_in(project / "runs/train") == [1, 2]


def test_an_edited_model_is_refused_after_an_upgrade_of_pillow(project, monkeypatch):
    monkeypatch.setattr(PIL, "__version__", "99.0")
    edit(project, "Tanh()", "Sigmoid()")
    with pytest.raises(samerun.InputError, match=r"model: 1 \(Tanh.* -> Sigmoid"):
        train_command(project / "train.yaml")


def test_a_head_is_not_taken_for_classes_with_other_numbers(project):
    edit(project, '"cat", "dog"', '"bats", "cat"')
    start = [f"init.path={project}/runs/train", f"run_dir={project}/next"]
    with pytest.raises(samerun.InputError, match=r"other numbers for the classes cat") as error:
        train_command(project / "train.yaml", start)
    train_command(project / "train.yaml", [*start, str(error.value).split()[-1].rstrip(".")])
    assert steps_in(project / "next") == [2]


def test_a_report_tells_other_data_under_one_path_and_replaces_only_a_report(project):
    (project / "seed.txt").write_text("1")
    train_command(project / "train.yaml", ["stop_after=1 step", f"run_dir={project}/other"])
    for _ in range(2):
        report([project / "runs/train", project / "other"], project / "page.html")
    page = (project / "page.html").read_text()
    assert "as many samples, but other ones" in page
    assert "same settings" not in page
    (project / "mine.html").write_text("mine")
    with pytest.raises(samerun.InputError, match="is no earlier report"):
        report([project / "other"], project / "mine.html")
    assert (project / "mine.html").read_text() == "mine"


def test_an_option_that_a_hook_has_changed_makes_no_other_model(tmp_path):
    class Annealing(samerun.Hook):
        def after_step(self, event):
            event.model[1].p = event.step / 10

    def trainer_of(model):
        task = samerun.Task(model=model, train_data=toys.points(16), criterion=nn.CrossEntropyLoss())
        return make_trainer(task, [Annealing()], run_dir=tmp_path, duration="2 steps")

    trainer_of(model := nn.Sequential(nn.Linear(5, 3), nn.Dropout(0.5))).fit()
    assert model[1].p == 0.2 and trainer_of(model).step == 2
    with pytest.raises(samerun.InputError, match=r"inplace=False\) -> Dropout\(.*inplace=True"):
        trainer_of(nn.Sequential(nn.Linear(5, 3), nn.Dropout(0.5, inplace=True)))
