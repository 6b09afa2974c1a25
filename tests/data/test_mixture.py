"""`Mixture`, and named validation sets."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun
from tests.data.test_batches import Indexed, Stream, loader, rows, sample, seen_here, task_of
from tests.runs import make_trainer, on_layout


class From(Indexed):
    def __init__(self, first, size):
        super().__init__(size)
        self.first = first

    def __getitem__(self, index):
        return sample(self.first + index, self.epoch)


def mixture(web=3):
    return samerun.Mixture({"web": (From(0, 5), web), "code": (From(10, 2), 1)})


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=7))
def test_shares_hold_to_one_sample_in_every_prefix(shares):
    length, counts = 2 * sum(shares) + 3, Counter()
    mixed = samerun.Mixture({str(n): ([n] * length, share) for n, share in enumerate(shares)})
    for place in range(length):
        counts[mixed[place]] += 1
        assert all(abs(counts[n] - (place + 1) * share / sum(shares)) < 1 for n, share in enumerate(shares))


@pytest.mark.parametrize("shares", [(0.75, 0.25), (0.3, 0.1), (1, 1 / 3), (3 * 10**12, 10**12)])
def test_shares_may_be_written_in_any_unit(shares):
    mixed, whole = (samerun.Mixture({"a": (["a"] * 9, a), "b": (["b"] * 9, b)}) for a, b in (shares, (3, 1)))
    assert list(mixed) == list(whole)


def test_each_source_has_shuffled_epochs_of_its_own():
    seen = rows(seen_here(mixture(), duration="20 steps"))
    for first, size, count in (0, 5, 90), (10, 2, 30):
        own = [row for row in seen if first <= row[0] < first + size]
        epochs = [tuple(row[0] for row in own[start : start + size]) for start in range(0, count, size)]
        assert [row[1] for row in own] == [place // size for place in range(count)]
        assert {tuple(sorted(epoch)) for epoch in epochs} == {tuple(range(first, first + size))}
        assert len(set(epochs)) > 1
    assert rows(seen_here(loader(mixture(), shuffle=True))) == seen[:24]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_it_resumes_on_another_layout_but_not_with_other_shares(tmp_path):
    before = on_layout("ddp=2", lambda: seen_here(mixture(), run_dir=tmp_path, stop_after="2 steps"))
    with pytest.raises(samerun.InputError, match="train_data: mixture of 3 x 5 samples"):
        seen_here(mixture(web=2), run_dir=tmp_path)
    assert rows(*before, seen_here(mixture(), run_dir=tmp_path, data={"workers": 2})) == rows(seen_here(mixture()))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "takes names with a dataset"),
        ({"a": Indexed()}, "a dataset and its share"),
        ({"a": (Stream(), 1)}, "is a Stream"),
        ({"a": ([], 1)}, "is empty"),
        *(({"a": ([1], share)}, "Give a number above 0") for share in (0, -1, True, "3", math.nan, math.inf)),
        ({"a": ([1], 1), "b": ([1], 10**7)}, "'a' is under one part in 100,000"),
    ],
)
def test_a_bad_mixture_is_refused(sources, message):
    with pytest.raises(samerun.InputError, match=message):
        samerun.Mixture(sources)


@pytest.mark.parametrize("layout", ["single", "fsdp=2"])
def test_named_sets_score_as_each_does_alone(layout):
    def sets():
        return {"web": Indexed(5), "code-v1.2": Stream(3)}

    def scores(val_data):
        return make_trainer(task_of(Indexed(), val_data), ema={"decay": 0.9}).evaluate()

    expected = {
        key.replace("/", f"/{name}/"): value for name, data in sets().items() for key, value in scores(data).items()
    }
    assert "val_ema/code-v1.2/loss" in expected
    assert on_layout(layout, lambda: scores(sets()))[0] == pytest.approx(expected, abs=1e-12, rel=0)


def test_the_best_checkpoints_metric_must_name_a_set(tmp_path):
    with pytest.raises(samerun.InputError, match="Choose one, as in val/web/loss"):
        make_trainer(task_of(Indexed(), {"web": Indexed()}), run_dir=tmp_path, checkpoint={"best": {}})


@pytest.mark.parametrize(
    ("val_data", "message"),
    [
        ({}, "empty dict"),
        ({"a/b": [1]}, "cannot stand before"),
        ({"x": torch.ones(2)}, "dict of tensors"),
        (mixture(), "Give a dict of named sets"),
    ],
)
def test_bad_validation_sets_are_refused(val_data, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(task_of(Indexed(), val_data))
