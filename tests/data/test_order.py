from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun.data.order import DataRank, Permutation


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(0, 2**64), st.integers(0, 10**9))
def test_permutation_is_a_bijection(size, seed, epoch):
    assert sorted(Permutation(size, seed, epoch)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 5, 16, 17])
def test_every_sample_is_as_likely_in_every_place_and_after_every_other(size):
    epochs = 1000
    orders = [list(Permutation(size, 0, epoch)) for epoch in range(epochs)]
    places = Counter(pair for order in orders for pair in enumerate(order))
    neighbours = Counter(pair for order in orders for pair in pairwise(order))
    assert (len(places), len(neighbours)) == (size * size, size * (size - 1))
    for counts in places, neighbours:
        chi_squared = sum((count - epochs / size) ** 2 for count in counts.values()) / (epochs / size)
        assert chi_squared < len(counts) + 5 * (2 * len(counts)) ** 0.5


def test_start_of_a_huge_epoch_is_spread_over_the_whole_dataset():
    order = Permutation(10**12, 0, 0)
    samples = [order[place] for place in range(2000)]
    for counts in Counter(sample // 10**11 for sample in samples), Counter(sample % 10 for sample in samples):
        assert sum((counts[bucket] - 200) ** 2 / 200 for bucket in range(10)) < 30


def test_order_is_the_one_that_stored_runs_depend_on():
    assert list(Permutation(10, 0, 0)) == [8, 2, 1, 9, 7, 6, 3, 5, 4, 0]
    assert list(Permutation(10, 0, 1)) == [6, 5, 7, 2, 4, 0, 1, 9, 8, 3]
    assert list(Permutation(10, 1, 0)) == [8, 9, 7, 6, 1, 4, 2, 5, 0, 3]
    assert [Permutation(10**12, 42, 7)[place] for place in (0, 1, 10**12 - 1)] == [
        677005486706,
        990761770325,
        848751680733,
    ]


@given(st.integers(1, 12), st.integers(0, 30), st.booleans())
def test_hands_hold_each_micro_batch_once_and_in_order(ranks, extra, lockstep):
    shares = [DataRank(rank, ranks, lockstep).share(ranks + extra) for rank in range(ranks)]
    real = [[index for index, is_padding in share if not is_padding] for share in shares]
    assert [index for indices in real for index in indices] == list(range(ranks + extra))
    assert max(map(len, real)) == len(real[0]) <= min(map(len, real)) + 1
    for share, indices in zip(shares, real, strict=True):
        assert len(share) == len(real[0] if lockstep else indices)
        assert {index for index, _ in share} == set(indices)
        assert not share[-1][1]  # the last backward pass sums the gradients, so it is a real one


@given(st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_ranks_beyond_the_micro_batches_repeat_one(micro_batches, more, lockstep):
    ranks = micro_batches + more
    passes = [one for rank in range(ranks) for one in DataRank(rank, ranks, lockstep).share(micro_batches)]
    assert len(passes) == ranks
    assert passes[0] == (0, False)
    assert [index for index, is_padding in passes if not is_padding] == list(range(micro_batches))
    assert {index for index, _ in passes} == set(range(micro_batches))
