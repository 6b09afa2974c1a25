import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun.checkpoint.format import Checkpoint, write_manifest
from samerun.checkpoint.saver import Index, Snapshot
from samerun.checkpoint.team import Team
from samerun.errors import CheckpointError
from samerun.tensors.shards import Shard

SHAPES = st.lists(st.integers(0, 4), max_size=4).map(tuple)


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


@st.composite
def splits(draw, shape):
    """Shards that hold each value of `numbered(shape)` once: flat stretches, or a grid. Some may be empty."""

    def pieces(size):
        return list(itertools.pairwise([0, *sorted(draw(st.lists(st.integers(0, size), max_size=2))), size]))

    whole = numbered(shape)
    if draw(st.booleans()):
        return [Shard(whole.flatten()[start:end].clone(), shape, start) for start, end in pieces(whole.numel())]
    cells = itertools.product(*(pieces(size) if axis < 2 else [(0, size)] for axis, size in enumerate(shape)))
    return [
        Shard(whole[tuple(slice(*span) for span in cell)].clone(), shape, tuple(start for start, _ in cell))
        for cell in cells
    ]


@settings(deadline=None, derandomize=True)
@given(SHAPES.flatmap(splits))
def test_boxes_are_views_that_say_where_each_value_belongs(shards):
    whole = numbered(shards[0].shape)
    for shard in shards:
        assert sum(box.numel() for _, box in shard.boxes()) == shard.local.numel()
        for offset, box in shard.boxes():
            assert box.ndim == whole.ndim
            for within in itertools.product(*map(range, box.shape)):
                assert box[within] == whole[tuple(map(sum, zip(offset, within, strict=True)))]
        blank = shard.like(torch.full_like(shard.local, -1))
        blank.fill_from(whole)
        assert torch.equal(blank.local, shard.local)
    assert sum(shard.holds_origin for shard in shards) == 1 or not whole.numel()


@given(st.text(st.characters(codec="utf-8")), st.integers(1, 9), st.integers(1, 4))
def test_one_copy_in_one_replica_writes_a_tensor(name, copies, replicas):
    ranks = range(copies * replicas)
    teams = [Team(rank, ranks[rank % copies :: copies], ranks) for rank in ranks]
    shares = [team.share_of(name, Shard.whole(torch.zeros(1), team.rank % copies, copies)) for team in teams]
    assert sum(share is not None for share in shares) == 1


def save(shards, folder):
    index = Index()
    snapshots = [Snapshot(Team(rank)) for rank in range(len(shards))]
    for snapshot, shard in zip(snapshots, shards, strict=True):
        snapshot.add_shard("weights/w", shard)
        snapshot.write(folder)
        index.merge(snapshot.index)
    write_manifest(folder, vars(index))
    return Checkpoint.open(folder)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(split=SHAPES.flatmap(lambda shape: st.tuples(splits(shape), splits(shape))))
def test_any_split_is_read_into_any_other(split, tmp_path_factory):
    checkpoint = save(split[0], tmp_path_factory.mktemp("split"))
    assert torch.equal(checkpoint.read("weights/w"), numbered(split[0][0].shape))
    for shard in split[1]:
        checkpoint.read_into("weights/w", blank := shard.like(torch.full_like(shard.local, -1)))
        assert torch.equal(blank.local, shard.local)


def test_part_that_no_rank_saved_is_an_error(tmp_path):
    checkpoint = save([Shard(torch.ones(2), (5,), (0,))], tmp_path)
    with pytest.raises(CheckpointError, match="holds 2 values"):
        checkpoint.read("weights/w")
