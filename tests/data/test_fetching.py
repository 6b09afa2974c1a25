"""Loading through `__getitems__` gives the samples that `__getitem__` gives, with their random numbers."""

import itertools
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import samerun
from samerun.data import fetching
from samerun.data.batches import BatchSizes, Position
from samerun.data.loading import Loader
from samerun.data.order import DataRank
from samerun.data.sources import describe

SIZE = 200


def loaded(dataset, **settings):
    """Two epochs, as text that shows types and values."""
    config = samerun.Config(duration="1 step", batch={"size": 8, "micro": 4}, data=settings)
    loader = Loader(describe("train_data", dataset, list, config), BatchSizes(8, 4), DataRank(), False)
    steps = itertools.islice(loader.after(0, Position()), len(dataset) // 4)
    return [repr(([micro.data for micro in step.micro_batches], step.failures)) for step in steps]


def assert_as_singly(make, monkeypatch, **settings):
    together = loaded(make(), **settings)
    with monkeypatch.context() as patch:
        patch.setattr(fetching, "_may_fetch", lambda dataset: False)
        assert together == loaded(make(), **settings)


def table(**more):
    numbers = range(SIZE)
    columns = {
        "number": [*numbers],
        "text": ["x" * (n % 5) for n in numbers],
        "ragged": [[0.5] * (n % 50 // 47 * 2 + n % 97 // 96) for n in numbers],
        "nested": [[[n] * (1 + n % 61 // 60), [n]] for n in numbers],
        "struct": [{"a": n, "b": [n] * (1 + n % 43 // 42)} for n in numbers],
    }
    return datasets.Dataset.from_dict(columns | more)


def rarely_padding(batch):
    rows = [[number] * (1 + (number == 123)) for number in batch["number"]]
    return {"row": [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]}


TABLES = {
    "python": table,
    "torch": lambda: table().with_format("torch"),
    "numpy": lambda: table().with_format("numpy", ["number", "ragged", "nested"], output_all_columns=True),
    "null": lambda: table(rare=[None if n == 123 else n for n in range(SIZE)]).with_format("torch"),
    "inner null": lambda: table(rare=[[None if n == 123 else n] for n in range(SIZE)]).with_format("torch"),
    "random": lambda: table().with_transform(lambda batch: {"noise": torch.rand(len(batch["number"]))}),
    "padding": lambda: table().with_transform(rarely_padding),
}


@pytest.mark.parametrize("kind", TABLES)
def test_datasets_sets(kind, monkeypatch):
    assert_as_singly(TABLES[kind], monkeypatch, shuffle=False)


class Own:
    def __init__(self, draw=None, broken=()):
        self.draw, self.broken, self.epoch, self.single_loads = draw, broken, 0, 0

    def __len__(self):
        return SIZE - 1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def _read(self, index):
        if index in self.broken:
            raise OSError(f"{index} is broken")
        return index, self.epoch, self.draw() if self.draw and index == 123 else 0

    def __getitem__(self, index):
        self.single_loads += 1
        return self._read(index)

    def __getitems__(self, indices):
        return [*map(self._read, indices)]


class Overriding(Own):
    def __getitem__(self, index):
        return None if index == 123 else super().__getitem__(index)


class Collating(Own):
    def __getitems__(self, indices):
        return [(*sample[:2], max(indices)) for sample in super().__getitems__(indices)]


OWN = {
    "plain": Own,
    "torch": lambda: Own(lambda: torch.rand(())),
    "numpy": lambda: Own(np.random.rand),
    "random": lambda: Own(random.random),
    "subclass": Overriding,
    "by batch": Collating,
    "wrapped": lambda: Subset(ConcatDataset([TABLES["torch"](), TABLES["random"](), Own()]), range(-1, -500, -3)),
    "mixture": lambda: samerun.Mixture({"a": (Own(random.random), 3), "b": (Subset(table(), range(9, 30)), 2)}),
}


@pytest.mark.parametrize("kind", OWN)
def test_own_and_wrapped_sets(kind, monkeypatch):
    assert_as_singly(OWN[kind], monkeypatch, shuffle=kind in ("wrapped", "mixture"))


def test_few_samples_are_loaded_singly(monkeypatch):
    loaded(Subset(own := Own(), [*range(100)] * 8))
    assert own.single_loads < 100
    keys, get = [], datasets.Dataset.__getitem__
    monkeypatch.setattr(datasets.Dataset, "__getitem__", lambda self, key: keys.append(key) or get(self, key))
    loaded(TABLES["torch"]())
    assert sum(isinstance(key, int) for key in keys) < 100


def test_failing_sample_is_named_or_skipped(monkeypatch):
    with pytest.raises(OSError, match="123 is broken"):
        loaded(Own(broken=[123]))
    assert_as_singly(lambda: Own(broken=[1, 123]), monkeypatch, shuffle=False, on_error="skip")
