"""The manual's Python. A block that is a fragment gets the names that it leaves to the reader."""

import json
import os
import random
import signal
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

import samerun
from samerun.tasks import language_model
from tests import toys
from tests.docs.blocks import executed, runs
from tests.ranks import on_ranks
from tests.runs import Recorder, assert_same_run, assert_weights, make_trainer, train


def value_of(code, **names):
    return eval(code, {"samerun": samerun, "torch": torch} | names)


@runs("README.md", code="trainer.fit()")
def test_readme_script_learns(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert executed(code)["trainer"].evaluate()["val/loss"] < 0.2


@runs("docs/start.md", task="def make_task", fit="trainer.fit()")
@runs("docs/reference/python.md", predict="trainer.predict", tokens="def token_loss", metrics="F1Score")
def test_a_task_runs_from_python(task, fit, predict, tokens, metrics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "quadrants.py").write_text(task)
    names = executed(task, fit, predict, tokens, metrics)
    del sys.modules["quadrants"]
    assert names["scores"]["val/loss"] < 0.3
    assert len(names["losses"]) == names["trainer"].total_steps
    assert_weights(safetensors.torch.load_file("first.safetensors"), names["trainer"].weights())
    assert (names["labels"] == torch.tensor([label for _, label in names["test_set"]])).sum() > 80

    with_metrics = replace(names["make_task"](), criterion=names["criterion"])
    scores = train(with_metrics, duration="1 epoch", batch={"size": 20}).lines[-1]
    assert scores["val/f1"] > 0.8 and scores["val/auc"] > 0.9

    tied = toys.tied_task(loss=lambda model, batch: names["token_loss"](lambda x: model(x).transpose(1, 2), batch))
    assert_same_run(*(train(tied, duration="2 steps", batch={"size": 12, "micro": n}) for n in (1, 12)), 1e-12)


@runs("docs/reference/hooks.md", worst="WorstLoss", forward="class Forward")
def test_hooks(worst, forward):
    task, config = toys.tied_task(), samerun.Config(duration="4 steps", batch={"size": 4})
    trainer = executed(worst, samerun=samerun, torch=torch, task=task, config=config)["trainer"]
    trainer.fit()
    steps = [line for line in trainer.history() if "loss" in line]
    assert steps[-1]["worst_loss"] == max(line["loss"] for line in steps)

    sent = []
    tracker = SimpleNamespace(log=lambda line, step: sent.append(step))
    hook = executed(forward, samerun=samerun, tracker=tracker)["Forward"]()
    result = train(task, hooks=[hook], eval={"every": "2 steps"})
    assert sent == [line["step"] for line in result.lines]


@runs("docs/reference/data.md", mixture="samerun.Mixture(", shards="samerun.Shards(")
def test_a_mixture_and_shards(mixture, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.jsonl").write_text("1\n2\n")
    assert list(executed(mixture, samerun=samerun, web=[0] * 3, code=[1])["train_data"]).count(1) == 1
    assert list(executed(shards, samerun=samerun, Path=Path)["train_data"]) == [b"1\n", b"2\n"]


@runs("docs/reference/data.md", code="class TokenBudget")
def test_batches_by_a_token_budget(code):
    lengths, shapes = [100 * n for n in range(1, 21)], []

    def loss(model, batch):
        shapes.append(batch.shape[:2])
        return samerun.Mean(model(batch).square().sum(), batch.sum())

    given = {"dataset": [torch.ones(length, 1) for length in lengths], "lengths": lengths, "DataLoader": DataLoader}
    data = executed(code, random=random, pad=lambda rows: nn.utils.rnn.pad_sequence(rows, True), **given)["train_data"]
    task = samerun.Task(model=lambda: nn.Linear(1, 1), train_data=data, loss=loss)
    trainer = samerun.Trainer(task, samerun.Config(duration="1 epoch", batch={"size": 1}))
    trainer.fit()
    assert trainer.history()[-1]["samples"] == 20
    assert max(rows * length for rows, length in shapes) <= 4096 and len({rows for rows, _ in shapes}) > 1


def rows():
    return torch.randn(24, 4, generator=torch.Generator().manual_seed(0))


def squares(model, batch):
    return model(batch).square().mean()


class Net(nn.Module):
    def __init__(self, width=4, depth=2):
        super().__init__()
        layers = ({"up": nn.Linear(width, 8), "down": nn.Linear(8, width)} for _ in range(depth))
        self.blocks = nn.ModuleList(Block(nn.ModuleDict(own)) for own in layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return x + self.mlp.down(self.mlp.up(x).tanh())


def net_task(**fields):
    return samerun.Task(model=Net, train_data=rows(), loss=squares, **fields)


@runs("docs/checkpoint-format.md", code="manifest.json")
def test_a_sharded_tensor_is_read_without_samerun(code, tmp_path):
    weights = train(net_task(), "fsdp=2", run_dir=tmp_path, duration="1 step").weights
    folder = tmp_path / "checkpoints/step-00000001"
    names = executed(code, folder=folder, json=json, torch=torch, safetensors=safetensors)
    assert len(names["entry"]["chunks"]) == 2
    assert torch.equal(names["whole"], weights["head.weight"])


@runs("docs/guides/layouts.md", code="def tensor_plan")
def test_the_tensor_plan_gives_the_same_run(code):
    assert_same_run(train(net_task(tensor_plan=executed(code)["tensor_plan"]), "tp=2"), train(net_task()), 1e-12)


@runs("docs/guides/performance.md", code="def initialize")
def test_a_model_is_built_on_the_meta_device(code):
    given = {"Transformer": lambda width, depth: Net(), "data": rows(), "loss": squares}
    task = executed(code, samerun=samerun, torch=torch, nn=nn, **given)["task"]
    weights = make_trainer(task).weights()
    assert 0.01 < weights["blocks.0.mlp.up.weight"].std() < 0.03
    assert weights["norm.weight"].eq(1).all() and not weights["head.bias"].any()


@runs("docs/reference/optimization.md", code="RMSprop")
def test_an_optimizer_of_ones_own(code):
    task = value_of(code.replace("...", "**rest"), rest={"model": Net, "train_data": rows(), "loss": squares})
    lines = train(task, optimizer={}).lines
    assert lines[0]["lr"] == 1e-3 and lines[-1]["loss"] < lines[0]["loss"]


@runs("docs/guides/methods.md", whole="batch_loss=")
def test_a_whole_batch_loss(whole):
    def clip():
        model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("image", "text")})
        model.log_scale = nn.Parameter(torch.zeros(()))
        return model

    def contrastive(images, texts, log_scale):
        return nn.functional.cross_entropy(images @ texts.T * log_scale.exp(), torch.arange(len(images)))

    task = value_of(whole, Clip=clip, pairs=[(row, -row) for row in rows()], contrastive=contrastive)
    sgd = {"name": "sgd", "lr": 0.1}  # Adam would scale up the gradient of the texts' bias, which is all rounding
    assert_same_run(*(train(task, optimizer=sgd, batch={"size": 12, "micro": n}) for n in (2, 12)), 1e-12)


@runs("docs/reference/language-model.md", packing="Packer", sampling="import generate")
def test_packing_and_generating(packing, sampling, tmp_path, capsys):
    shown = eval(packing.splitlines()[-1].removeprefix("# "), {"tensor": torch.tensor})
    torch.testing.assert_close(executed(packing)["rows"][0], shown)

    (tmp_path / "code.txt").write_text("def abc " * 400)
    task = language_model.make_task(data=tmp_path / "code.txt", context=64, width=16, depth=1, heads=1)
    trainer = make_trainer(task, duration="150 steps", batch={"size": 2}, optimizer={"lr": 0.01})
    trainer.fit()
    executed(sampling, trainer=trainer)
    assert "abc def abc" in capsys.readouterr().out


@runs("docs/guides/checkpoints.md", code="samerun.Stopped")
def test_a_signal_is_caught(code, tmp_path):
    class Preempt(Recorder):
        def after_step(self, event):
            if event.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    def run():
        printed, trainer = [], make_trainer(net_task(), [Preempt()], run_dir=tmp_path)
        executed(code, samerun=samerun, trainer=trainer, print=printed.append)
        return printed

    assert on_ranks(1, run) == [["Saved step 3 on SIGTERM"]]
