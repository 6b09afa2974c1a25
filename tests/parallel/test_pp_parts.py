"""The parts of a pipeline that need no ranks. These also fail if PyTorch changes what `internals` leans on."""

import itertools

import pytest
import torch
from torch import nn

from samerun.config.parallel import passes_for
from samerun.internals.pipelining import backward_to_input
from samerun.parallel.pipeline.cuts import Stage, choose_stages
from samerun.parallel.pipeline.program import Action, program
from samerun.parallel.pipeline.stages import layers_of
from tests import toys


def test_stages_are_balanced_by_cost_and_a_lookup_costs_nothing():
    with torch.device("meta"):
        blocks = [nn.Linear(10, 10, bias=False) for _ in range(6)]
        layers = [nn.Embedding(1000, 10), *blocks, nn.Linear(10, 20, bias=False)]
    assert choose_stages(layers, blocks, 2, 1) == [Stage(0, 0, 5), Stage(1, 5, 8)]
    assert [stage.rank for stage in choose_stages(layers, blocks, 2, 2)] == [0, 1, 0, 1]


def test_a_model_without_blocks_is_cut_before_a_layer_with_weights():
    assert choose_stages([nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2)], [], 2, 1) == [Stage(0, 0, 2), Stage(1, 2, 3)]


def test_an_inner_sequence_of_blocks_is_opened():
    stem, *blocks, head = toys.batchnorm_model()
    assert len(layers_of(toys.batchnorm_task(), nn.Sequential(stem, nn.Sequential(*blocks), head), blocks)) == 4


@pytest.mark.parametrize(("schedule", "chunks"), [("1f1b", 1), ("gpipe", 1), ("interleaved", 2), ("zero-bubble", 3)])
def test_every_accepted_count_runs_to_its_end_even_if_sends_block(schedule, chunks):
    for ranks, count in itertools.product((2, 3, 4), range(1, 10)):
        if (padded := passes_for(schedule, ranks, count)) != count:
            assert padded == passes_for(schedule, ranks, count + 1)
            with pytest.raises(ValueError, match=r"[Nn]umber of microbatches"):
                program(schedule, ranks, chunks, count, True)
            continue
        programs, done = program(schedule, ranks, chunks, count, True), []
        while any(programs):
            before = len(done)
            for actions in filter(None, programs):
                kind, stage, slot, peer = actions[0]
                if kind == "send" and programs[peer % ranks][0] == Action("receive", peer, slot, stage):
                    programs[peer % ranks].pop(0)
                elif kind in ("send", "receive"):
                    continue
                done.append(actions.pop(0))
            assert len(done) > before, f"{ranks} ranks deadlock on {count} micro-batches"
        kinds = "FIW" if schedule == "zero-bubble" else "FB"
        passes = sorted(action[:3] for action in done if action.kind != "send")
        assert passes == sorted(itertools.product(kinds, range(ranks * chunks), range(count)))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_halves_of_a_backward_pass_make_the_whole(is_tied):
    model = toys.seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)))
    if is_tied:
        model[2].weight = model[0].weight
    source = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    leaves = [source, *model.parameters()]
    expected = torch.autograd.grad(model(source).square().sum(), leaves)
    second_half = backward_to_input(model(source).square().sum(), source)
    assert [leaf.grad is not None for leaf in leaves] == [True] + [False] * (len(leaves) - 1)
    second_half()
    torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected, atol=1e-15, rtol=0)
