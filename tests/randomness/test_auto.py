"""`batch.micro: auto`, with a model that raises PyTorch's own out-of-memory error above a size."""

import json
import logging
import os

import pytest
import torch
from torch import nn

import samerun
from samerun.device import memory
from tests import toys
from tests.methods.subjects import Clip, Gan
from tests.parallel import pipeline_toys
from tests.runs import assert_same_run, make_trainer, on_layout, train

SETTINGS = {"duration": "4 steps", "optimizer": {"name": "sgd", "lr": 0.05}}
AUTO = SETTINGS | {"batch": {"size": 12, "micro": "auto"}}


def limited(module, limit, in_backward=False, rank=None):
    """`limit(step)` is the most samples that the module can take."""

    def check(size, step):
        if size > limit(step) and rank in (None, int(os.environ.get("RANK", 0))):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def hook(_module, _inputs, output):
        size, step = len(output), samerun.current().step
        if not in_backward:
            check(size, step)
        elif output.requires_grad:
            output.register_hook(lambda _: check(size, step))

    module.register_forward_hook(hook)


def task_with(limit=lambda step: 99, **where):
    def model():
        built = toys.TiedModel(0.2, depth=4)
        limited(built.blocks[2].down, limit, **where)
        return built

    return toys.tied_task(randomness=True, model=model, layers=pipeline_toys.tied_layers)


def fixed(task, micro=1, layout="single", **settings):
    return train(task, layout, randomness="sample", **SETTINGS | {"batch": {"size": 12, "micro": micro}} | settings)


def chosen(run_dir):
    return json.loads((run_dir / "micro.json").read_text())["micro"]


@pytest.mark.parametrize(
    ("layout", "limit", "where", "size"),
    [
        ("single", 99, {}, 12),
        ("single", 5, {"in_backward": True}, 4),
        ("ddp=2", 99, {}, 6),
        ("zero=2", 3, {"rank": 1, "in_backward": True}, 3),
        ("fsdp=2", 5, {}, 4),
        ("fsdp=2", 2, {"in_backward": True}, 2),
        ("tp=2", 7, {}, 6),
        ("pp=2", 99, {}, 6),
        ("pp=2", 3, {"in_backward": True}, 3),
        pytest.param("fsdp=2,pp=2", 2, {}, 2, marks=pytest.mark.slow),
    ],
)
def test_it_takes_the_largest_size_that_fits_and_leaves_no_trace(layout, limit, where, size, tmp_path):
    run = train(task_with(lambda step: limit, **where), layout, run_dir=tmp_path, **AUTO)
    assert chosen(tmp_path) == size
    assert_same_run(run, fixed(task_with()), 1e-12)


def test_it_says_its_size_and_a_resume_keeps_it_and_so_the_bits(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "samerun"):
        train(task_with(lambda step: 3), run_dir=tmp_path, stop_after="2 steps", **AUTO)
        resumed = train(task_with(), run_dir=tmp_path, **AUTO)
    assert caplog.messages == [
        "batch.micro: auto takes 3, as 4 ran out of memory.",
        "batch.micro: auto takes 3, as in the last launch.",
    ]
    assert_same_run(resumed, fixed(task_with(), 3))


def test_a_size_whose_peak_would_not_fit_is_never_tried(tmp_path, monkeypatch):
    sizes = []

    def loss(model, batch):
        sizes.append(len(batch[0]))
        return model(batch[0]).square().mean()

    monkeypatch.setattr(memory, "peak_bytes", lambda device: 10**9 * (2 + max(sizes)))
    monkeypatch.setattr(memory, "usable_bytes", lambda device, ranks: 7.5e9)
    train(toys.tied_task(loss=loss), run_dir=tmp_path, **AUTO)
    assert chosen(tmp_path) == max(sizes) == 4


class Counting(samerun.Hook):
    def __init__(self):
        self.samples = 0

    def after_loss(self, event):
        self.samples += len(event.batch[0])

    def state_dict(self):
        return {"samples": self.samples}

    def load_state_dict(self, state):
        self.samples = state["samples"]


def shrinking(step):
    return 99 if step < 3 else 2


@pytest.mark.parametrize(
    ("layout", "where"),
    [("single", {"in_backward": True}), ("ddp=2", {"rank": 1, "in_backward": True}), ("zero=2", {"rank": 0})],
)
def test_a_step_that_runs_out_of_memory_is_redone(layout, where, tmp_path):
    counting = Counting()
    run = train(task_with(shrinking, **where), layout, [counting], run_dir=tmp_path, **AUTO)
    assert chosen(tmp_path) == 2
    assert_same_run(run, fixed(task_with()), 1e-12)
    assert layout != "single" or counting.samples == 4 * 12


@pytest.mark.parametrize(("subject", "part"), [(Gan, "generator"), (Clip, "text")])
def test_phases_and_whole_batch_losses_are_redone_too(subject, part):
    def model():
        built = subject.task(dropout=0.2).model()
        limited(getattr(built, part), shrinking, in_backward=subject is Gan, rank=1)
        return built

    assert_same_run(train(subject.task(model=model), "ddp=2", **AUTO), fixed(subject.task(dropout=0.2)), 1e-12)


@pytest.mark.parametrize("has_lanes", [False, True])
@pytest.mark.slow
def test_a_stream_loses_no_sample_to_the_search_or_to_a_redone_step(has_lanes):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.randn(17, 5))

    def task(limit):
        def model():
            limited(built := nn.Sequential(nn.Linear(5, 3), nn.Dropout(0.2)), limit)
            return built

        data = samerun.Shards(range(3), lambda shard: torch.ones(7, 5).cumsum(0) + shard) if has_lanes else Stream()
        return samerun.Task(model=model, train_data=data, loss=lambda model, batch: model(batch).sin().mean())

    assert_same_run(train(task(shrinking), data={"workers": 1}, **AUTO), fixed(task(lambda step: 99)), 1e-12)


@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2"])
@pytest.mark.slow
def test_elsewhere_the_same_command_again_takes_a_smaller_size(layout, tmp_path):
    def launch():
        task = task_with(lambda step: 99 if step < 3 else 4)
        make_trainer(task, layout=layout, run_dir=tmp_path, checkpoint={"every": "1 step"}, **AUTO).fit()

    with pytest.raises(samerun.TrainingError, match="Run the same command again, which then takes 4"):
        on_layout(layout, launch)
    run = train(task_with(lambda step: 4), layout, run_dir=tmp_path, **AUTO)
    assert_same_run(run, fixed(task_with()), 1e-12)


def test_an_evaluation_that_runs_out_of_memory_is_made_by_the_same_command_again(tmp_path):
    def loss(model, batch):
        if not model.training and samerun.current().step and len(batch[0]) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return model(batch[0]).square().mean()

    task, evaluating = toys.tied_task(loss=loss), {"eval": {"every": "2 steps"}}
    with pytest.raises(samerun.TrainingError, match=r"12 in an evaluation.\nRun the same command again.* takes 6"):
        train(task, run_dir=tmp_path, **AUTO | evaluating)
    assert_same_run(train(task, run_dir=tmp_path, **AUTO | evaluating), fixed(task, **evaluating), 1e-12)


@pytest.mark.slow
def test_deepspeed_finds_its_size_at_the_second_launch(tmp_path):
    task, settings = task_with(lambda step: 3), AUTO | {"precision": "fp32", "run_dir": tmp_path}
    with pytest.raises(samerun.TrainingError, match="Run the same command again, which then takes 3"):
        on_layout("deepspeed=2", lambda: make_trainer(task, layout="deepspeed=2", **settings).fit())
    expected = fixed(task_with(), precision="fp32")
    assert_same_run(train(task, "deepspeed=2", **settings), expected, 1e-5)
    assert_same_run(train(task_with(), "deepspeed=2", **settings | {"run_dir": None}), expected, 1e-5)


def test_another_error_on_one_rank_is_not_taken_for_memory():
    def loss(model, batch):
        if samerun.current().step == 2:
            raise KeyError("mine") if os.environ["RANK"] == "1" else torch.OutOfMemoryError("CUDA out of memory.")
        return model(batch[0]).square().mean()

    def launch():
        with pytest.raises((KeyError, torch.OutOfMemoryError)) as raised:
            make_trainer(toys.tied_task(loss=loss), layout="ddp=2", **AUTO).fit()
        return raised.type

    assert on_layout("ddp=2", launch) == [torch.OutOfMemoryError, KeyError]


@pytest.mark.parametrize("micro", [4, "auto"])
def test_what_cannot_be_helped_keeps_its_error_and_names_the_settings(micro):
    with pytest.raises(torch.OutOfMemoryError, match=r"parallel\.activation_checkpointing"):
        train(task_with(lambda step: 0), **SETTINGS | {"batch": {"size": 12, "micro": micro}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, r"auto, but 1\.1 is a BatchNorm in training mode"),
        ({"randomness": "micro-batch"}, "Set it to sample"),
        (
            {"batch": {"size": 12, "micro": "largest"}},
            "batch.micro is 'largest', but must be a whole number from 1, or",
        ),
    ],
)
def test_what_auto_would_change_is_refused(changes, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(toys.batchnorm_task(), **AUTO | changes)
