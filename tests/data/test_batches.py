"""What reaches the model: from datasets, streams and DataLoaders, on any layout, and across resumes."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import samerun
from samerun.data.batches import BatchSizes, Position
from samerun.data.loading import Loader
from samerun.data.order import DataRank
from samerun.data.sources import describe
from tests.ranks import CONTEXT
from tests.runs import make_trainer, on_layout

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital' is deprecated")

SIZE = 8
SETTINGS = {"duration": "4 steps", "batch": {"size": 6, "micro": 2}}
"""Three epochs, two of which end within a batch."""


def sample(index, epoch=0):
    return torch.tensor([index, epoch, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


class Indexed:
    def __init__(self, size=SIZE):
        self.size, self.epoch = size, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, self.epoch)


class Stream(data.IterableDataset):
    """Has no state, so it is resumed by skipping."""

    def __init__(self, size=SIZE, first=0):
        self.size, self.first, self.epoch, self.reads = size, first, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def read(self, index):
        self.reads += 1
        return sample(self.first + index, self.epoch)

    def __iter__(self):
        return map(self.read, range(self.size))


class Cursor:
    """Its state is the very list that it goes on changing."""

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __next__(self):
        if self.at[0] == self.stream.size:
            raise StopIteration
        self.at[0] += 1
        return self.stream.read(self.at[0] - 1)


class StateInDataset(Stream, Cursor):
    at = None

    def __iter__(self):
        self.at = self.at or [0]
        while self.at[0] < self.size:
            self.at[0] += 1
            yield self.read(self.at[0] - 1)
        self.at = None


class StateInIterator(Stream):
    def __iter__(self):
        cursor = Cursor()
        cursor.stream, cursor.at = self, [0]
        return cursor


class OwnIterator(Stream, Cursor):
    def __iter__(self):
        self.stream, self.at = self, [0]
        return self


STATEFUL = [StateInDataset, StateInIterator, OwnIterator]


def loader(dataset, **options):
    return data.DataLoader(dataset, batch_size=2, **options)


def weighted(**options):
    generator = torch.Generator().manual_seed(os.getpid())
    return loader(Indexed(), sampler=data.WeightedRandomSampler(range(SIZE), SIZE, generator=generator), **options)


class Seen(samerun.Hook):
    def __init__(self):
        self.micro_batches = {}

    def before_forward(self, event):
        self.micro_batches[event.step, event.micro_batch] = event.batch.tolist()


def task_of(train_data, val_data=None, **fields):
    def loss(model, batch):
        # Each sample has a decimal digit of its own, which tells how often it was counted.
        digits = samerun.Mean((10 ** batch[:, 0]).sum(), len(batch))
        return {"loss": model(batch).square().mean(), "digits": digits, "draws": batch[:, 2:].mean()}

    return samerun.Task(model=lambda: nn.Linear(5, 1), train_data=train_data, val_data=val_data, loss=loss, **fields)


def seen_here(train_data, **settings):
    make_trainer(task_of(train_data), [seen := Seen()], **SETTINGS | settings).fit()
    return seen.micro_batches


def rows(*parts):
    """The samples in the order of the run, from any number of ranks or launches."""
    merged = {key: batch for part in parts for key, batch in part.items()}
    assert len(merged) == sum(map(len, parts))
    return [row for key in sorted(merged) for row in merged[key]]


def indices(samples):
    return [int(row[0]) for row in samples]


KINDS = {
    "dataset": Indexed,
    "stream": Stream,
    "loader": lambda: loader(Indexed(), shuffle=True),
    "loader of a stream": lambda: loader(Stream()),
    "loader with a sampler": weighted,
}


@pytest.mark.parametrize(("layout", "workers"), [("single", 2), ("ddp=2", 1), ("ddp=3", 0)])
@pytest.mark.slow
def test_samples_and_draws_are_the_same_on_any_layout_and_worker_count(layout, workers):
    ranks = on_layout(layout, lambda: {k: seen_here(make(), data={"workers": workers}) for k, make in KINDS.items()})
    for kind, make in KINDS.items():
        assert rows(*(rank[kind] for rank in ranks)) == rows(seen_here(make())), kind


def test_workers_that_are_not_forked_give_the_same_samples():
    options = {"num_workers": 1, "multiprocessing_context": CONTEXT}
    assert seen_here(weighted(**options)) == seen_here(weighted())
    assert seen_here(loader(Stream(), **options)) == seen_here(Stream())


@pytest.mark.parametrize("kind", ["dataset", "stream", "loader", "loader of a stream"])
def test_every_epoch_has_every_sample_once_with_draws_of_its_own(kind):
    samples = rows(seen_here(KINDS[kind]()))
    epochs = [indices(samples[start : start + SIZE]) for start in range(0, 3 * SIZE, SIZE)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SIZE))] * 3
    assert len(set(map(tuple, epochs))) == (1 if "stream" in kind else 3)
    assert [row[1] for row in samples] == [0] * SIZE + [1] * SIZE + [2] * SIZE
    assert len({draw for row in samples for draw in row[2:]}) == 3 * len(samples)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Indexed, weighted, Stream, *STATEFUL])
@pytest.mark.slow
def test_stopping_at_every_step_gives_the_unbroken_stream(make, workers, tmp_path):
    """Every other step ends with its epoch."""
    settings = {"duration": "6 steps", "batch": {"size": 4, "micro": 2}}
    parts = [
        seen_here(make(), run_dir=tmp_path, stop_after=f"{stop} steps", data={"workers": workers}, **settings)
        for stop in range(1, 7)
    ]
    assert rows(*parts) == rows(seen_here(Stream() if make in STATEFUL else make(), **settings))


@pytest.mark.parametrize("make", STATEFUL)
def test_stream_resumes_through_its_state_as_under_torchdata(make, tmp_path):
    first, second = StatefulDataLoader(make(20), batch_size=6), StatefulDataLoader(make(20), batch_size=6)
    next(iter(first))
    second.load_state_dict(first.state_dict())

    seen_here(make(20), run_dir=tmp_path, stop_after="1 step", data={"workers": 1})
    resumed = rows(seen_here(stream := make(20), run_dir=tmp_path, stop_after="2 steps"))

    assert indices(resumed) == indices(next(iter(second))) == list(range(6, 12))
    assert stream.reads == 6


def test_stream_resumes_on_another_layout(tmp_path):
    before = on_layout("ddp=3", lambda: seen_here(StateInDataset(), run_dir=tmp_path, stop_after="2 steps"))
    assert rows(*before, seen_here(StateInDataset(), run_dir=tmp_path)) == rows(seen_here(Stream()))


def test_stream_that_has_shrunk_since_the_checkpoint_is_refused(tmp_path):
    seen_here(Stream(), run_dir=tmp_path, stop_after="1 step")
    with pytest.raises(samerun.InputError, match="ended after 5 samples"):
        seen_here(Stream(5), run_dir=tmp_path)


def test_epochs_need_a_stream_with_a_length():
    class Sized(Stream):
        def __len__(self):
            return self.size

    with pytest.raises(samerun.InputError, match="stream of unknown length"):
        seen_here(Stream(), duration="3 epochs")
    assert rows(seen_here(Sized(), duration="3 epochs")) == rows(seen_here(Stream()))


def test_distributed_sampler_loses_no_sample():
    def run():
        dataset = Indexed()
        return seen_here(loader(dataset, sampler=data.DistributedSampler(dataset, 2, int(os.environ["RANK"]))))

    assert rows(*on_layout("ddp=2", run)) == rows(seen_here(Indexed()))


@pytest.mark.parametrize("sampler", [data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, list])
def test_sampler_over_a_part_of_the_dataset_is_obeyed(sampler):
    assert sorted(indices(rows(seen_here(loader(Indexed(), sampler=sampler(range(3))))))) == sorted([0, 1, 2] * 8)


@pytest.mark.parametrize("make", [Indexed, Stream])
def test_loaders_collate_function_and_worker_init_are_used(make):
    def start_worker(_):
        dataset = data.get_worker_info().dataset
        assert type(dataset) is make
        dataset.set_epoch, dataset.epoch = lambda _: None, 7

    given = loader(make(), num_workers=2, worker_init_fn=start_worker, collate_fn=lambda s: -torch.stack(s))
    assert [row[:2] for row in rows(seen_here(given))] == [[-index, -7] for index in range(SIZE)] * 3


def test_streams_that_differ_between_ranks_are_noticed_by_all():
    def run():
        rank = int(os.environ["RANK"])
        with pytest.raises(samerun.InputError, match="train_data ended on one rank before another"):
            seen_here(Stream(SIZE + rank))
        for sizes in (4, 5), (5, 9):
            with pytest.raises(samerun.InputError, match="val_data ended on one rank before another"):
                make_trainer(task_of(Indexed(), Stream(sizes[rank])), **SETTINGS).evaluate()
        with pytest.raises(samerun.InputError, match="train_data gave the ranks different samples"):
            seen_here(Stream(first=SIZE * rank))

    on_layout("ddp=2", run)


@pytest.mark.parametrize(("layout", "sizes"), [("single", [5]), ("ddp=2", [4, 5]), ("ddp=3", [5]), ("ddp=4", [1])])
def test_evaluation_counts_each_sample_once(layout, sizes):
    def scores():
        results = []
        for size in sizes:
            kinds = Indexed(size), Stream(size), StateInDataset(size), loader(Indexed(size), shuffle=True)
            for val_data in *kinds, loader(Stream(size), num_workers=int(layout == "single")):
                trainer = make_trainer(task_of(Indexed(), val_data), batch={"size": 8, "micro": 2})
                results.append((size, trainer.evaluate()))
            assert trainer.evaluate() == results[-1][1]
        return results

    ranks = on_layout(layout, scores)
    for size, result in ranks[0]:
        expected = make_trainer(task_of(Indexed(), Indexed(size))).evaluate()
        assert result == pytest.approx(expected | {"val/digits": int("1" * size) / size}, abs=1e-12, rel=0)
    assert ranks == [ranks[0]] * len(ranks)


@pytest.mark.parametrize("make", [Indexed, Stream])
def test_ranks_in_lockstep_run_equally_many_micro_batches(make):
    config = samerun.Config(duration="1 step", batch={"size": 8, "micro": 2})
    source = describe("val_data", make(7), None, config)
    loaders = [
        Loader(source, BatchSizes(8, 2), DataRank(rank, 3, lockstep=True), pin_memory=False) for rank in range(3)
    ]
    evaluation = [[micro for batch in loader.once() for micro in batch.micro_batches] for loader in loaders]
    training = [next(loader.after(0, Position())).micro_batches for loader in loaders]
    for shares, expected in (evaluation, [*range(7)]), (training, [*range(7), 0]):
        assert list(map(len, shares)) == [2, 2, 2]
        real = {micro.index: micro.data for share in shares for micro in share if not micro.is_padding}
        assert indices(rows(real)) == expected


class Spent(data.IterableDataset):
    def __init__(self):
        self.samples = map(sample, range(SIZE))

    def __iter__(self):
        return self.samples


class Split(data.DistributedSampler): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.DataLoader(Indexed(), batch_size=3), "batch_size=3"),
        (lambda: data.DataLoader(Indexed(), batch_size=None), "has batch_size=None"),
        (lambda: loader(Indexed(), sampler=Split(Indexed(), 2, 0)), "splits the data between ranks"),
        (lambda: Indexed(0), "is empty"),
        (lambda: iter(Stream()), "only once"),
        (lambda: Stream(0), "no sample in epoch 0"),
        (Spent, "no sample in epoch 1"),
    ],
)
def test_data_that_cannot_give_the_run_is_refused(make, message):
    with pytest.raises(samerun.InputError, match=message):
        seen_here(make())
