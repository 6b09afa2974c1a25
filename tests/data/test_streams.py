"""`Shards`, and the streams of other libraries."""

import itertools
import os
import pickle
import threading
from collections import Counter

import datasets
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import get_worker_info

import samerun
from samerun.data.batches import Position
from samerun.data.jobs import Pickled
from samerun.data.lanes import Cursor, Lane
from samerun.data.loading import Loader
from samerun.data.order import DataRank
from samerun.data.sources import describe
from tests.data.test_batches import Indexed, Seen, StateInIterator, Stream, indices, rows, sample, seen_here, task_of
from tests.runs import make_trainer, on_layout

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*WebDataset")

SIZES = [3, 5, 0, 4, 1, 6, 2, 3, 4]
SETTINGS = {"duration": "8 steps", "batch": {"size": 8, "micro": 2}}


def read(shard):
    assert get_worker_info() is None
    return (sample(10 * shard + place) for place in range(SIZES[shard]))


def shards(buffer=3, **options):
    return samerun.Shards(range(len(SIZES)), read, buffer, **options)


def lane(stream, number, lanes, cursor=Cursor(), shuffle=True):  # noqa: B008
    return Lane(stream, 0, shuffle, number, lanes, cursor)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=6).filter(any), st.integers(0, 9), st.integers(0, 40), st.data()
)
def test_a_lane_goes_on_from_its_cursor(sizes, buffer, stop, data):
    stream = samerun.Shards(range(len(sizes)), lambda n: [(n, i) for i in range(sizes[n])], buffer)
    lanes = data.draw(st.integers(1, len(sizes)))
    first = lane(stream, lanes - 1, lanes)
    parts = first.take(stop) + lane(stream, lanes - 1, lanes, first.cursor).take(30)
    assert parts == lane(stream, lanes - 1, lanes).take(stop + 30)


@pytest.mark.parametrize(("buffer", "lanes"), [(0, 1), (4, 1), (100, 2), (5, 4)])
def test_each_epoch_has_each_sample_once(buffer, lanes):
    stream = samerun.Shards(range(8), lambda n: range(10 * n, 10 * n + 3), buffer)
    readers = [lane(stream, number, lanes) for number in range(lanes)]
    epochs = [[value for reader in readers for value in reader.take(24 // lanes)] for _ in range(3)]
    assert [sorted(epoch) for epoch in epochs] == [list(stream)] * 3
    assert len(set(map(tuple, epochs))) == 3
    assert all(b == a + 1 for a, b in zip(epochs[0][::3], epochs[0][1::3], strict=True)) == (buffer == 0)


def test_lanes_share_uneven_shards_evenly_without_shuffling():
    stream = samerun.Shards(range(5), lambda n: [n])
    seen = Counter(value for number in range(2) for value in lane(stream, number, 2, shuffle=False).take(50))
    assert seen == dict.fromkeys(range(5), 20)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [None, 2])
def test_one_order_on_any_layout_with_any_workers_stopped_at_every_step(lanes, tmp_path):
    hops = [("ddp=4", 0), ("single", 2), ("ddp=2", 2), ("fsdp=4", 2), ("single", 0), ("fsdp=3", 0), ("ddp=2", 0)]
    parts = []
    for stop, (layout, workers) in enumerate([*hops, ("single", 1)], 1):
        options = SETTINGS | {"run_dir": tmp_path, "stop_after": f"{stop} steps", "data": {"workers": workers}}
        parts += on_layout(layout, lambda options=options: seen_here(shards(lanes=lanes), **options))
    unbroken = rows(seen_here(shards(lanes=lanes), **SETTINGS))
    assert rows(*parts) == unbroken
    assert len({row[2] for row in unbroken}) == 64


def counted(log, count=64):
    def read(shard):
        for place in range(50):
            log.append(shard)
            yield sample(place)

    return samerun.Shards(range(count), read, buffer=4)


def batches(data, rank=DataRank(), position=Position(), **settings):  # noqa: B008
    config = samerun.Config(**SETTINGS | settings)
    source = describe("train_data", data, None, config)
    return Loader(source, config.batch, rank, pin_memory=False).after(0, position)


def test_each_of_four_ranks_reads_a_quarter():
    logs = [[] for _ in range(5)]
    for log, rank in zip(logs, [*(DataRank(rank, 4) for rank in range(4)), DataRank()], strict=True):
        assert len(list(itertools.islice(batches(counted(log), rank), 100))) == 100
    assert [len(log) / len(logs[4]) for log in logs[:4]] == [0.25] * 4


def test_a_late_resume_reads_no_more_than_an_early_one():
    def reads_to_resume(step):
        [last], log = itertools.islice(batches(counted([])), step - 1, step), []
        next(batches(counted(log), position=last.position))
        return len(log)

    assert reads_to_resume(1220) == reads_to_resume(20) < 8 * 50


def test_shards_are_scored_once():
    stream = samerun.Shards([(0, 1), (2,), (3, 4)], lambda shard: map(sample, shard), buffer=4)
    for result in on_layout("ddp=2", lambda: make_trainer(task_of(Indexed(), stream), **SETTINGS).evaluate()):
        assert result["val/digits"] == 11111 / 5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: samerun.Shards("a/*.tar", read), "takes a list"),
        (lambda: samerun.Shards([], read), "no shards"),
        (lambda: shards(buffer=-1), "buffer is -1"),
        (lambda: shards(lanes=10), "from 1 to 9"),
        (lambda: shards(lanes=3), "Make it a multiple of 3"),
        (lambda: samerun.Shards([2], read), "gave no sample"),
    ],
)
def test_bad_shards_are_refused(make, message):
    with pytest.raises(samerun.InputError, match=message):
        seen_here(make(), **SETTINGS)


def test_a_resume_refuses_other_lanes_another_buffer_and_a_shorter_shard(tmp_path):
    settings = SETTINGS | {"run_dir": tmp_path}
    seen_here(samerun.Shards([0], lambda _: map(sample, range(20))), stop_after="1 step", **settings)
    with pytest.raises(samerun.InputError, match=r"buffer 0 -> .* buffer 2"):
        seen_here(samerun.Shards([0], read, buffer=2), **settings)
    with pytest.raises(samerun.InputError, match="ended after 3 samples"):
        seen_here(samerun.Shards([0], read), **settings)
    seen_here(shards(), stop_after="1 step", **settings | {"run_dir": tmp_path / "b"})
    with pytest.raises(samerun.InputError, match="started with 8"):
        seen_here(shards(lanes=2), **settings | {"run_dir": tmp_path / "b"})


def test_an_error_names_its_shard_and_costs_no_step(tmp_path):
    def breaking(shard):
        yield from map(sample, range(17))
        raise OSError("bad block")

    task = task_of(samerun.Shards(["part-7"], breaking))
    trainer = make_trainer(task, run_dir=tmp_path, data={"workers": 2}, **SETTINGS)
    with pytest.raises(OSError, match=r"(?s)bad block.*part-7"):
        trainer.fit()
    assert make_trainer(task, run_dir=tmp_path, **SETTINGS).step == 2


def test_samples_are_sent_as_they_are_and_without_what_they_are_slices_of():
    samples = [torch.arange(10**5)[5:9], torch.eye(3).T[1:], torch.tensor(True), torch.ones(2).bfloat16()]
    content = Pickled.of(samples).content
    torch.testing.assert_close(pickle.loads(content), samples, rtol=0, atol=0)
    assert len(content) < 2000


def stamped(samples):
    return torch.stack([torch.cat([torch.tensor([os.getpid()]), row[0][1:]]) for row in samples])


@pytest.mark.parametrize(("extra", "processes"), [(lambda: None, 3), (threading.Lock, 1)])
def test_all_workers_collate_a_stream_unless_its_samples_cannot_be_sent(extra, processes):
    class Paired(Stream):
        def read(self, index):
            return super().read(index), extra()

    task = samerun.Task(
        model=lambda: torch.nn.Linear(5, 1), train_data=Paired(), collate=stamped, loss=lambda m, b: m(b).mean()
    )
    make_trainer(task, [seen := Seen()], data={"workers": 3}, **SETTINGS).fit()
    assert len({row[0] for row in rows(seen.micro_batches)} - {os.getpid()}) == processes


@pytest.mark.parametrize(("workers", "micro", "most"), [(2, 16, 16 + 4 * 16), (2, 1, 16 + 16)])
def test_workers_run_ahead_by_a_step_or_two_micro_batches_each(workers, micro, most):
    class Counting(torch.utils.data.Sampler):
        drawn = 0

        def __len__(self):
            return 1

        def __iter__(self):
            self.drawn += 1
            return iter([0])

    data = torch.utils.data.DataLoader(Indexed(), micro, sampler=(sampler := Counting()), num_workers=workers)
    loading = batches(data, batch={"size": 16, "micro": micro})
    next(loading)
    loading.close()
    assert sampler.drawn == most


def table(size=40):
    return datasets.Dataset.from_dict({"row": [[index, 0.0, 0.0, 0.0, 0.0] for index in range(size)]})


def seen_of(train_data, **settings):
    def collate(samples):
        return torch.tensor([[*sample["row"]] for sample in samples], dtype=torch.float64)

    make_trainer(task_of(train_data, collate=collate), [seen := Seen()], **SETTINGS | settings).fit()
    return seen.micro_batches


class Wrapping(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner, self.state_dict, self.load_state_dict = inner, inner.state_dict, inner.load_state_dict

    def __iter__(self):
        return iter(self.inner)


OF_DATASETS = {
    "wrapped": lambda: Wrapping(OF_DATASETS["shuffled"]()),
    "map-style": lambda: table().shuffle(seed=1),
    "stream": lambda: table().to_iterable_dataset(4).map(lambda batch: batch, batched=True, batch_size=3),
    "shuffled": lambda: table().to_iterable_dataset(4).shuffle(seed=1, buffer_size=7).map(lambda row: row),
    "interleaved": lambda: datasets.interleave_datasets(
        [
            table().select(part).to_iterable_dataset(2).shuffle(seed=1, buffer_size=5)
            for part in (range(20), range(20, 40))
        ]
    ),
}


@pytest.mark.parametrize("kind", OF_DATASETS)
@pytest.mark.slow
def test_datasets_resume_exactly(kind, tmp_path):
    make = OF_DATASETS[kind]
    parts = [
        seen_of(make(), run_dir=tmp_path, stop_after=f"{stop} steps", data={"workers": workers})
        for stop, workers in ((2, 0), (5, 2), (6, 0), (8, 1))
    ]
    assert rows(*parts) == (unbroken := rows(seen_of(make())))
    own, order = [row["row"][0] for row in make()], sorted if kind == "map-style" else list
    assert order(indices(unbroken[: len(own)])) == order(own)


def test_a_stream_that_is_split_by_rank_is_an_error():
    def run():
        with pytest.raises(samerun.InputError, match=r"(?s)different samples.*split_dataset_by_node"):
            seen_of(split_dataset_by_node(table().to_iterable_dataset(4), int(os.environ["RANK"]), 2))

    on_layout("ddp=2", run)


def detshuffled():
    records = [{"row": [index, 0, 0, 0, 0]} for index in range(20)]
    return webdataset.DataPipeline(lambda: iter(records), webdataset.detshuffle(8, 4, seed=3))


def test_a_stream_that_counts_its_passes_resumes_in_a_later_epoch(tmp_path):
    parts = [seen_of(detshuffled(), run_dir=tmp_path, stop_after=f"{stop} steps") for stop in (1, 3, 6, 8)]
    assert rows(*parts) == (unbroken := rows(seen_of(detshuffled())))
    assert unbroken[:20] != unbroken[20:40]


ACCEPT = {"resume": {"accept_changes": ["train_data"]}}


def test_a_stream_that_gives_other_samples_on_a_resume_is_an_error_and_once_accepted_starts_at_its_start(tmp_path):
    seen_here(Stream(), run_dir=tmp_path, stop_after="2 steps")
    with pytest.raises(samerun.InputError, match="starts epoch 1 with other samples"):
        seen_here(Stream(first=1), run_dir=tmp_path)
    parts = [seen_here(Stream(first=1), run_dir=tmp_path, stop_after=f"{stop} steps", **ACCEPT) for stop in (3, 4)]
    assert indices(rows(*parts)) == [*range(1, 9), 1, 2, 3, 4]


def test_a_stream_with_noise_of_its_own_goes_on_from_its_place_once_accepted(tmp_path):
    noise = itertools.count()

    class Noisy(Stream):
        def read(self, index):
            return torch.tensor([index, next(noise), 0, 0, 0], dtype=torch.float64)

    seen_here(Noisy(40), run_dir=tmp_path, stop_after="2 steps")
    assert indices(rows(seen_here(Noisy(40), run_dir=tmp_path, **ACCEPT))) == [*range(12, 24)]


def told(first, length=None):
    class Told(StateInIterator):
        samerun_fingerprint = f"from {first}"

    if length:
        Told.__len__ = lambda _: length
    return Told(40, first)


def one_shard(first, buffer=0):
    return samerun.Shards([f"from-{first}"], lambda _: map(sample, range(first, first + 40)), buffer)


@pytest.mark.parametrize(
    ("old", "new", "first"),
    [
        (told(0), told(100), 100),
        (told(0, length=40), told(100, length=40), 112),
        (one_shard(0), one_shard(100), 100),
        (shards(), one_shard(100), 100),
        (one_shard(0), one_shard(0, buffer=1), 12),
    ],
    ids=["a stream with a state", "corrected samples", "other shards", "fewer shards than lanes", "another buffer"],
)
def test_a_new_stream_is_refused_and_once_accepted_starts_at_its_start(old, new, first, tmp_path):
    seen_here(old, run_dir=tmp_path, stop_after="2 steps")
    with pytest.raises(samerun.InputError, match="train_data"):
        seen_here(new, run_dir=tmp_path)
    parts = [seen_here(new, run_dir=tmp_path, stop_after=f"{stop} steps", **ACCEPT) for stop in (3, 4)]
    assert indices(rows(*parts)) == [*range(first, first + 12)]
