"""`exact: true` gives the same bits on single, ddp, zero, fsdp and pp."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import samerun
from samerun.data.order import DataRank
from samerun.parallel.sum_tree import TreeSum, leaf, nodes_within
from tests import toys
from tests.parallel import pipeline_toys
from tests.runs import allocated_peak, assert_same_run, assert_weights, logged, make_trainer, on_layout, train

SETTINGS = {
    "exact": True,
    "duration": "12 steps",
    "batch": {"size": 10, "micro": 2},  # five micro-batches, so that the tree is lopsided
    "clip": {"value": 1.0},
    "ema": {"decay": 0.9},
    "eval": {"every": "7 steps"},
}
TASK = toys.tied_task(randomness=True, depth=2, layers=pipeline_toys.tied_layers)
SHORT = SETTINGS | {"duration": "3 steps", "precision": "bf16"}

HOPS = [
    ("ddp=4", 1),
    ("fsdp=2,pp=2", 2),
    ("single", 4),
    ("fsdp=4", 5),
    ("zero=3", 7),
    ("pp=2", 8),
    ("fsdp=2", 10),
    ("ddp=2", 12),
]
# Adam and clipping both hide a gradient that is off by a constant factor; plain SGD does not.
PLAIN = {
    "sgd": ("momentum", None, lambda groups: torch.optim.SGD(groups, 0.01, 0.9)),
    "adamw": ("adamw", 1.0, lambda groups: torch.optim.AdamW(groups, 0.01)),
}
WITHOUT_RANDOMNESS = toys.tied_task(depth=2, layers=pipeline_toys.tied_layers)


def run_of(recipe, layout):
    """A precision, with dropout and augmentation; or an optimizer, in a run that a plain loop can repeat."""
    if recipe not in PLAIN:
        return train(TASK, layout, precision=recipe, **SETTINGS)
    name, limit, _ = PLAIN[recipe]
    settings = {"duration": "4 steps", "optimizer": {"name": name, "lr": 0.01, "weight_decay": 0.1}}
    settings |= {"data": {"shuffle": False}, "clip": {"value": limit} if limit else {}}
    return train(WITHOUT_RANDOMNESS, layout, **SETTINGS | settings)


@cache
def single_run(recipe):
    return run_of(recipe, "single")


@pytest.mark.parametrize("recipe", ["fp32", "bf16", *PLAIN])
@pytest.mark.parametrize("layout", ["ddp=2", "ddp=3", "zero=2", "fsdp=2", "fsdp=4", "pp=2", "fsdp=2,pp=2"])
@pytest.mark.slow
def test_layout_gives_identical_bits(layout, recipe):
    assert_same_run(run := run_of(recipe, layout), single_run(recipe))
    if recipe in PLAIN:
        _, limit, build = PLAIN[recipe]
        model, batches = toys.seeded(WITHOUT_RANDOMNESS.model), toys.whole_batches(WITHOUT_RANDOMNESS.train_data, 10, 4)
        clip = limit and partial(nn.utils.clip_grad_norm_, list(model.parameters()), limit)
        losses = toys.plain_loop(model, batches, build(toys.decay_groups(model, 0.1)), clip)
        assert_weights(run.weights, model.state_dict(), 1e-12)
        assert [line["loss"] for line in run.lines if "loss" in line] == pytest.approx(losses, abs=1e-12, rel=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_run_that_hops_between_layouts_gives_identical_bits(precision, tmp_path):
    for layout, step in HOPS:
        run = train(TASK, layout, precision=precision, run_dir=tmp_path, stop_after=f"{step} steps", **SETTINGS)
    assert_same_run(run, single_run(precision))
    assert logged(tmp_path) == single_run(precision).lines


class Tangled(nn.Module):
    """Its order of sums is easy to upset. One weight serves three stages, a block is called twice, all blocks read
    one tensor twice, one parameter is a scalar, and only some micro-batches use another."""

    def __init__(self):
        super().__init__()
        self.stem, self.shared, self.rare = nn.Linear(5, 37), nn.Linear(37, 37), nn.Linear(37, 37)
        self.blocks = nn.ModuleList(Reader() for _ in range(4))
        self.scale = nn.Parameter(torch.tensor(1.5))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value, self.norm = nn.Linear(37, 37), nn.Linear(37, 37), nn.BatchNorm1d(37)

    def forward(self, hidden, memories):
        (memory,) = memories
        return self.norm(hidden + nn.functional.dropout(self.key(memory) * self.value(memory.tanh()), 0.1)).tanh()


def tangled_layers(model):
    def start(self, _, batch):
        memory = self.shared(self.stem(batch[0])).to(batch[0].dtype)
        return self.rare(memory) if batch[0][0, 0] > 0.5 else memory, memory

    def read(self, hidden, _):
        return self.block(self.block(hidden[0], hidden[1:]), memories=[hidden[1]]), hidden[1]

    def share(self, hidden, _):
        return self.shared(self.shared(hidden[0])), hidden[1]

    def score(self, hidden, batch):
        logits = self.shared(hidden[0])[:, :3] * self.scale
        return samerun.Mean(nn.functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits))

    reads = [pipeline_toys.Layer(read, block=block) for block in model.blocks]
    first = pipeline_toys.Layer(start, stem=model.stem, shared=model.shared, rare=model.rare)
    last = pipeline_toys.Layer(score, shared=model.shared, scale=model.scale)
    return [first, *reads[:2], pipeline_toys.Layer(share, shared=model.shared), *reads[2:], last]


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("fsdp=3", {}),
        ("ddp=3", {}),
        ("zero=3", {"optimizer": {"name": "momentum"}}),
        ("zero=2,pp=2", {}),
        ("fsdp=2,pp=2", {}),
        ("ddp=2,fsdp=2", {"precision": "fp16", "clip": {"mode": "agc", "value": 0.05}}),
        ("ddp=2,pp=2", {"precision": "fp64", "buffers": "averaged", "optimizer": {"name": "lamb"}}),
        ("pp=2", {"parallel": {"pipeline_schedule": "zero-bubble"}, "randomness": "sample"}),
        ("fsdp=2", {"precision": "fp32", "parallel": {"activation_checkpointing": True}, "optimizer": {"name": "sgd"}}),
    ],
)
@pytest.mark.oldest
def test_tangled_model_gives_identical_bits(layout, changes):
    task = toys.batchnorm_task(model=Tangled, layers=tangled_layers, loss=pipeline_toys.chained(tangled_layers))
    settings = SHORT | {"batch": {"size": 21 if "fsdp" in layout else 24, "micro": 3}} | changes
    expected = train(task, **settings | {"parallel": {}})
    assert_same_run(train(task, layout, **settings), expected)


def test_streams_and_phases_give_identical_bits_under_fsdp():
    def read(shard):
        return torch.randn(7, 5, generator=torch.Generator().manual_seed(shard))

    phases = {
        "first": samerun.Phase(lambda model, batch: model(batch).square().mean(), ["0.*", "1.*"]),
        "second": samerun.Phase(lambda model, batch: model(batch).sin().mean(), ["2.*", "3.*"]),
    }
    task = samerun.Task(model=toys.batchnorm_model, train_data=samerun.Shards(range(5), read), phases=phases)
    assert_same_run(train(task, "fsdp=2", **SHORT | {"eval": {}}), train(task, **SHORT | {"eval": {}}))


@pytest.mark.slow
def test_under_fsdp_no_rank_holds_all_gradients():
    def peak():
        task = toys.batchnorm_task(
            model=lambda: nn.Sequential(nn.Linear(5, 256), *(nn.Sequential(nn.Linear(256, 256)) for _ in range(16)))
        )
        trainer = make_trainer(task, layout="fsdp=4", **SHORT | {"precision": "fp32", "batch": {"size": 8, "micro": 1}})
        steps = trainer.steps()
        next(steps)
        return allocated_peak(lambda: next(steps))

    # The profiler misses it when one of gloo's threads happens to free a buffer, which can only add to a peak.
    assert max(on_layout("fsdp=4", lambda: min(peak() for _ in range(3)))) < 0.8 * 16 * 256 * 256 * 4


def test_a_reentrant_checkpoint_of_a_repeated_block_gives_identical_bits_under_fsdp():
    def loss(model, batch):
        hidden = model[0](batch[0])
        for _ in range(2):
            hidden = torch.utils.checkpoint.checkpoint(model[1], hidden, use_reentrant=True)
        return model[2:](hidden).mean()

    task = toys.batchnorm_task(loss=loss)
    assert_same_run(train(task, "fsdp=2", **SHORT), train(task, **SHORT))


def test_without_exact_the_bits_differ_and_with_it_only_the_bits():
    short = SETTINGS | {"duration": "5 steps"}
    inexact = short | {"exact": False, "precision": "fp32"}
    with pytest.raises(AssertionError):
        assert_same_run(train(TASK, "ddp=2", **inexact), train(TASK, **inexact))
    assert_same_run(train(TASK, "ddp=2", **short), train(TASK, **short | {"exact": False}), 1e-12)


def test_thread_count_changes_no_bit_and_is_given_back():
    wide = replace(toys.batchnorm_task(), model=lambda: nn.Sequential(nn.Linear(5, 70_000), nn.Linear(70_000, 3)))
    runs, before = [], torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(train(wide, precision="fp32", **SETTINGS | {"duration": "2 steps"}))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_same_run(*runs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "tp=2"}, "Use single, ddp, zero, fsdp or pp"),
        ({"layout": "fsdp=2", "parallel": {"reduce_dtype": "bf16"}}, "parallel.reduce_dtype rounds"),
        ({"layout": "fsdp=2", "channels_last": True}, "channels_last rounds"),
        ({"batch": {"size": 10, "micro": "auto"}}, "under exact the bits depend on it"),
        ({"parallel": {"sync_batchnorm": True}}, "sync_batchnorm"),
    ],
)
def test_what_cannot_be_exact_is_refused(changes, message):
    with pytest.raises(samerun.InputError, match=message):
        make_trainer(TASK, **SETTINGS | changes)


def tree_sum(values, number=0, width=1):
    """The definition: node i of w covers the micro-batches from ceil(i M / w)."""
    start, stop = (-(-edge * len(values) // width) for edge in (number, number + 1))
    if stop - start == 1:
        return values[start]
    return tree_sum(values, 2 * number, 2 * width) + tree_sum(values, 2 * number + 1, 2 * width)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 70), st.integers(1, 7), st.integers(1, 4))
def test_any_number_of_ranks_reach_the_sum_of_one_tree_in_logarithmic_memory(extra, replicas, width):
    count = extra + replicas * width
    values = torch.randn(count, 64, generator=torch.Generator().manual_seed(count)) * 1e3
    whole = TreeSum(count)
    for replica in range(replicas):
        ranks = [DataRank(replica * width + turn, replicas * width, True, width) for turn in range(width)]
        turns = zip(*(rank.share(count) for rank in ranks), strict=True)
        indices = [index for together in turns for index, is_padding in together if not is_padding]
        own = TreeSum(count)
        for index in indices:
            own.add(leaf(index), {"x": values[index]}, may_keep=False)
            assert len(own.nodes) <= 2 * count.bit_length()
        assert set(own.nodes) == set(nodes_within(range(min(indices), max(indices) + 1), count))
        for node, gradients in own.nodes.items():
            whole.add(node, gradients)
    assert torch.equal(whole.nodes[range(count)]["x"], tree_sum(values))


def test_a_schedule_free_optimizer_gives_identical_bits_under_fsdp(tmp_path):
    from schedulefree import AdamWScheduleFree

    task = replace(TASK, optimizer=partial(AdamWScheduleFree, lr=0.02))
    settings = SHORT | {"optimizer": {}, "eval": {"every": "1 step"}}
    train(task, "fsdp=2", run_dir=tmp_path, stop_after="2 steps", **settings)
    assert_same_run(train(task, "fsdp=2", run_dir=tmp_path, **settings), train(task, **settings))
