"""The promise, stated once for every layout."""

from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

import samerun
from tests import toys
from tests.runs import assert_lines, assert_same_run, assert_weights, logged, make_trainer, on_layout, train

LAYOUTS = [
    "ddp=2",
    "ddp=3",
    "zero=2",
    "zero=3",
    "ddp=2,zero=2",
    "fsdp=2",
    "fsdp=3",
    "ddp=2,fsdp=2",
    "tp=2",
    "fsdp=2,tp=2",
]
"""Those that compute in float64. tests/parallel has the rest."""
FEWER = [
    pytest.param(layout, marks=[pytest.mark.lengthy] * (layout.endswith("=3") or "," in layout)) for layout in LAYOUTS
]
"""The same, of which CI runs those on two ranks. Other tests here take it through the larger ones."""

RECIPE = {
    "duration": "10 steps",  # the third epoch begins in the ninth
    "schedule": {"name": "cosine", "warmup": "3 steps"},
    "clip": {"value": 2.0},
    "ema": {"decay": 0.8},
    "eval": {"every": "6 steps"},
}
OPTIMIZERS = {
    # Adam and clipping both hide a gradient that is off by a constant factor; plain SGD does not.
    "sgd": ({"name": "momentum", "lr": 0.01, "weight_decay": 0.1}, lambda g: torch.optim.SGD(g, 0.01, 0.9)),
    "adamw": ({"lr": 0.01, "weight_decay": 0.1}, lambda groups: torch.optim.AdamW(groups, 0.01)),
}


@cache
def single_run():
    return train(toys.tied_task(randomness=True), **RECIPE)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("layout", "micro"),
    [("single", 12), ("single", 1), ("single", 4), ("ddp=2", 6), ("ddp=2", 4), ("ddp=3", 3), ("ddp=3", 1)],
)
@pytest.mark.slow
def test_run_is_the_plain_loop(layout, micro, optimizer):
    settings, build = OPTIMIZERS[optimizer]
    task, model = toys.tied_task(), toys.seeded(toys.TiedModel)
    losses = toys.plain_loop(model, toys.whole_batches(task.train_data, 12, 6), build(toys.decay_groups(model, 0.1)))

    batch, data = {"size": 12, "micro": micro}, {"shuffle": False}
    run = train(task, layout, duration="6 steps", batch=batch, data=data, optimizer=settings)

    assert_weights(run.weights, model.state_dict(), 1e-12)
    assert [line["loss"] for line in run.lines if "loss" in line] == pytest.approx(losses, abs=1e-12, rel=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layout_gives_the_single_process_run(layout):
    assert_same_run(train(toys.tied_task(randomness=True), layout, **RECIPE), single_run(), 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_layout_gives_the_single_process_run_with_plain_sgd(layout):
    task, settings = toys.tied_task(randomness=True), {"optimizer": OPTIMIZERS["sgd"][0], "duration": "3 steps"}
    assert_same_run(train(task, layout, **settings), train(task, **settings), 1e-12)


def test_the_randomness_of_the_toy_matters():
    other = train(toys.tied_task(randomness=False), **RECIPE)
    assert (other.weights["head.weight"] - single_run().weights["head.weight"]).abs().max() > 1e-3


@pytest.mark.parametrize("layout", ["single", *LAYOUTS])
@pytest.mark.slow
def test_evaluation_gives_the_token_weighted_loss_of_101_samples(layout):
    data = toys.Sequences(101, seed=5)
    expected = functional.cross_entropy(toys.seeded(toys.TiedModel)(data.tokens), data.targets).item()
    scores = on_layout(layout, lambda: make_trainer(toys.tied_task(val_data=data), layout=layout).evaluate())
    assert scores == [{"val/loss": pytest.approx(expected, abs=1e-13, rel=0)}] * len(scores)


@pytest.mark.parametrize("layout", ["single", *FEWER])
@pytest.mark.slow
def test_resumed_run_is_the_unbroken_one_bit_for_bit(layout, tmp_path):
    # The stop comes after the warm-up and an evaluation, and the second epoch begins after it.
    task = toys.tied_task(randomness=True, size=56)
    settings = RECIPE | {"precision": "fp32", "duration": "6 steps", "eval": {"every": "3 steps"}}
    unbroken = train(task, layout, run_dir=tmp_path / "unbroken", **settings)
    assert train(task, layout, run_dir=tmp_path / "broken", stop_after="4 steps", **settings).step == 4
    assert_same_run(train(task, layout, run_dir=tmp_path / "broken", **settings), unbroken)
    assert logged(tmp_path / "broken") == logged(tmp_path / "unbroken") == unbroken.lines


@pytest.mark.parametrize("layout", FEWER)
@pytest.mark.slow
def test_layout_trades_checkpoints_with_single(layout, tmp_path):
    task = toys.tied_task(randomness=True)
    train(task, run_dir=tmp_path, stop_after="4 steps", **RECIPE)
    train(task, layout, run_dir=tmp_path, stop_after="6 steps", **RECIPE)
    assert_same_run(train(task, run_dir=tmp_path, **RECIPE), single_run(), 1e-12)


@pytest.mark.parametrize("static_graph", [False, True])
@pytest.mark.slow
def test_ddp_resumes_bit_for_bit_with_several_buckets(static_graph, tmp_path):
    """Sums of three depend on their order, which depends on how DDP fills its buckets of 1 and 25 MB."""

    def model():
        layers = [nn.Linear(5, 900), nn.Linear(900, 900), nn.Linear(900, 400), nn.Linear(400, 900), nn.Linear(900, 3)]
        return nn.Sequential(*[module for layer in layers for module in (layer, nn.Tanh())])

    def buckets():
        trainer = make_trainer(task, layout="ddp=3", **settings)
        trainer.fit()
        return len(trainer._placed.layout._backend._ddp.reducer._get_zeros_like_grad_buckets())

    task = samerun.Task(model=model, train_data=toys.points(50), criterion=nn.CrossEntropyLoss())
    settings = {"precision": "fp32", "duration": "4 steps", "parallel": {"static_graph": static_graph}}
    assert min(on_layout("ddp=3", buckets)) > 1
    train(task, "ddp=3", run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_same_run(train(task, "ddp=3", run_dir=tmp_path, **settings), train(task, "ddp=3", **settings))


def test_static_graph_gives_the_same_run():
    run = train(toys.tied_task(randomness=True), "ddp=2", parallel={"static_graph": True}, **RECIPE)
    assert_same_run(run, single_run(), 1e-12)


@pytest.mark.parametrize("layout", ["single", "ddp=2"])
@pytest.mark.slow
def test_compiled_run_is_the_same_run(layout):
    run = train(toys.tied_task(randomness=True), layout, compile=True, **RECIPE)
    assert_same_run(run, single_run(), 1e-12)


@pytest.mark.slow
def test_run_that_hops_over_five_layouts_ends_near_the_unbroken_one(tmp_path):
    task, settings = toys.tied_task(randomness=True), RECIPE | {"precision": "fp32"}  # DeepSpeed has no float64
    for number, layout in enumerate(["single", "fsdp=2", "deepspeed=2", "zero=3", "ddp=2"], 1):
        run = train(task, layout, run_dir=tmp_path, stop_after=f"{2 * number} steps", **settings)
    unbroken = train(task, **settings)
    assert_same_run(run, unbroken, 1e-5)
    assert_lines(logged(tmp_path), unbroken.lines, 1e-5)
