"""A run goes on with any number of processes: also too many for its micro-batches, or one that does not divide them."""

import pytest
import torch
from torch import nn

import samerun
from samerun.checkpoint.history import History
from tests import toys
from tests.methods.subjects import Clip, Dino, Gan
from tests.parallel import pipeline_toys
from tests.ranks import on_kept_ranks
from tests.runs import assert_lines, assert_same_run, assert_weights, logged, make_trainer, train

TWO = {"batch": {"size": 12, "micro": 6}}
FIVE = {"batch": {"size": 10, "micro": 2}}
EXACT = {"exact": True, "precision": "bf16"}
NOISY = toys.tied_task(randomness=True, depth=2)
CHAIN = pipeline_toys.tied_task()
# It has biases before a BatchNorm. Their gradient is all rounding, which Adam would scale up.
SPLITTABLE = toys.splittable_task(), TWO | {"optimizer": {"name": "momentum", "lr": 0.05}}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size, seed=0):
        self.points = toys.points(size, seed)

    def __iter__(self):
        return iter(self.points)


class Stateful(nn.Module):
    """A flag that the first forward sets, and an attribute that training sets and evaluation reads."""

    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(1, track_running_stats=True)
        self.register_buffer("has_started", torch.tensor(False))
        self.scale = 1.0

    def forward(self, hidden):
        if self.training:
            self.has_started.fill_(True)
            self.scale = 1 + samerun.current().step / 10
        return self.norm(hidden[:, None])[:, 0] * self.scale


def stateful_task():
    return toys.batchnorm_task(model=lambda: nn.Sequential(*toys.batchnorm_model(0.2), Stateful()))


def stream_task():
    return toys.batchnorm_task(train_data=Stream(29), val_data=Stream(7, 1))


def shards_task():
    return toys.batchnorm_task(train_data=samerun.Shards(range(6), lambda shard: toys.points(5, shard), buffer=3))


RUNS = {
    "no micro": (toys.tied_task(depth=2), {"batch": {"size": 8}}),
    "two samples": (toys.tied_task(depth=2), {"batch": {"size": 2}}),
    "auto": (NOISY, {"batch": {"size": 2, "micro": "auto"}}),
    "exact": (NOISY, FIVE | EXACT),
    "exact, one micro-batch": (NOISY, {"batch": {"size": 1, "micro": 1}} | EXACT),
    "exact, three micro-batches": (NOISY, {"batch": {"size": 6, "micro": 2}} | EXACT),
    "state": (stateful_task(), TWO),
    "exact, state": (stateful_task(), TWO | EXACT),
    "averaged buffers": (Dino.task(), Dino.settings | TWO),
    "stream": (stream_task(), TWO),
    "stream, workers": (stream_task(), TWO | {"data": {"workers": 2}}),
    "shards": (shards_task(), TWO),
    "whole-batch loss": (Clip.task(0.2), Clip.settings | TWO),
    "exact, whole-batch loss": (Clip.task(0.2), Clip.settings | TWO | {"exact": True}),
    "phases": (Gan.task(), Gan.settings | TWO),
}
PIPELINES = {
    f"{schedule}{', exact' * exact}": (CHAIN, FIVE | {"parallel": {"pipeline_schedule": schedule}, "exact": exact})
    for schedule in ("1f1b", "gpipe", "interleaved", "zero-bubble")
    for exact in (False, True)
} | {
    "auto": (CHAIN, {"batch": {"size": 2, "micro": "auto"}}),
    "state": SPLITTABLE,
}


def assert_runs_survive(runs, layout, sizes, folder):
    """Each of `runs` takes two steps on each number of processes, and must end as on one process."""
    steps = {"duration": f"{2 * len(sizes)} steps", "eval": {"every": "2 steps"}}
    runs = {name: (task, settings | steps) for name, (task, settings) in runs.items()}

    def go_on(step):
        weights = {}
        for name, (task, settings) in runs.items():
            trainer = make_trainer(task, layout=layout, run_dir=folder / name, stop_after=f"{step} steps", **settings)
            trainer.fit()
            weights[name] = trainer.weights()
        return weights

    for launch, size in enumerate(sizes, 1):
        everyone = on_kept_ranks(size, lambda launch=launch: go_on(2 * launch))
    for name, (task, settings) in runs.items():
        expected, tolerance = train(task, **settings), 0.0 if settings.get("exact") else 1e-12
        try:
            for weights in everyone:
                assert_weights(weights[name], expected.weights, tolerance)
            assert_lines(logged(folder / name), expected.lines, tolerance)
        except AssertionError as error:
            error.add_note(f"This is the run {name!r}.")
            raise


@pytest.mark.slow
def test_run_goes_on_with_fewer_processes_and_with_more(tmp_path):
    names = "no micro", "exact", "exact, one micro-batch", "state", "shards", "whole-batch loss"
    assert_runs_survive({name: RUNS[name] for name in names}, "ddp=auto", [3, 2, 3], tmp_path)
    stretches = History.of(tmp_path / "exact").stretches
    assert [stretch.machine["layout"] for stretch in stretches] == ["ddp=3", "ddp=2", "ddp=3"]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("factors", "sizes"),
    [
        ("ddp=auto", [4, 3, 2, 1, 5, 7]),
        ("zero=auto", [3, 5, 6]),
        ("ddp=auto,fsdp=2", [4, 2, 6]),
        ("fsdp=auto", [4, 1, 3]),
    ],
)
def test_every_kind_of_run_goes_on(factors, sizes, tmp_path):
    assert_runs_survive(RUNS, factors, sizes, tmp_path)


@pytest.mark.lengthy
def test_run_goes_on_beside_tp(tmp_path):
    assert_runs_survive({"state": SPLITTABLE}, "ddp=auto,tp=2", [2, 6], tmp_path)


@pytest.mark.lengthy
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_takes_more_ranks_than_micro_batches(stage):
    settings = TWO | {"precision": "fp32", "duration": "3 steps", "optimizer": {"name": "momentum", "lr": 0.05}}
    run = train(stateful_task(), "deepspeed=3", parallel={"deepspeed_stage": stage}, **settings)
    assert_same_run(run, train(stateful_task(), **settings), 1e-5)


@pytest.mark.parametrize(
    ("factors", "sizes"),
    [
        ("ddp=auto,pp=2", [2]),
        pytest.param("ddp=auto,pp=2", [4, 2, 6], marks=pytest.mark.lengthy),
        pytest.param("fsdp=auto,pp=2", [4, 6], marks=pytest.mark.lengthy),
    ],
)
def test_pipeline_pads_to_what_its_schedule_can_run(factors, sizes, tmp_path):
    few = {"interleaved, exact": PIPELINES["interleaved, exact"], "one": (CHAIN, {"batch": {"size": 1}})}
    assert_runs_survive(few if len(sizes) == 1 else PIPELINES | few, factors, sizes, tmp_path)


def test_processes_that_the_other_factors_do_not_divide_are_refused():
    with pytest.raises(samerun.InputError, match="ddp=auto,fsdp=3, which needs a multiple of 3 processes, but 2 were"):
        on_kept_ranks(2, lambda: make_trainer(NOISY, layout="ddp=auto,fsdp=3"))
