"""Under `randomness: sample`, each of PyTorch's ways to draw gives a sample the same numbers in any micro-batch, of
the right distribution, and independent of all others."""

import itertools
import math
import random
import sys
import threading

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import samerun
from samerun.device.compiling import Compiler
from samerun.model.random.operators import PerSampleRng, unfused_attention_dropout
from samerun.model.random.streams import Samples, seeded_generator
from tests.runs import make_trainer


def first_column(weights):
    return weights[:, :1] + torch.arange(4)


def attention(x):
    heads = x.view(len(x), 2, 3, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)


def in_inference_mode(x):
    with torch.inference_mode():
        return functional.dropout(x, 0.3)


# Each gets a row of 12 values between 0.2 and 0.8 for each sample.
COMMON = {
    "dropout": lambda x: functional.dropout(x, 0.3),
    "dropout of a transposed tensor": lambda x: functional.dropout(x.view(-1, 3, 4).transpose(1, 2), 0.3),
    "dropout of flattened rows": lambda x: functional.dropout(x.view(-1, 4), 0.3).view(len(x), -1),
    "dropout in place": lambda x: functional.dropout(x.clone(), 0.3, inplace=True),
    "dropout of channels": lambda x: functional.dropout2d(x.view(-1, 6, 2, 1), 0.3),
    "alpha dropout": lambda x: functional.alpha_dropout(x, 0.3, training=True),
    "attention": attention,
    "drop-path": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.7),
    "rand": lambda x: torch.rand(len(x), 5),
    "randn": lambda x: torch.randn(len(x)),
    "randint": lambda x: torch.randint(3, 1000, (len(x),)),
    "rand_like": torch.rand_like,
    "randn_like": lambda x: torch.randn_like(x.view(-1, 3, 4).transpose(1, 2)),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "normal": lambda x: torch.normal(2.0, 3.0, (len(x), 3)),
    "normal of tensors": lambda x: torch.normal(x, x[:1] * 0 + 2),
    "normal_": lambda x: torch.empty_like(x).normal_(1.0, 0.5),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 5),
    "bernoulli": torch.bernoulli,
    "bernoulli_ of a tensor": lambda x: torch.empty_like(x).bernoulli_(x),
    "multinomial": lambda x: torch.multinomial(first_column(x), 2),
    "multinomial of one row": lambda x: torch.multinomial(torch.arange(1.0, 6), len(x), replacement=True),
}
RARE = {
    "native dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout in inference mode": in_inference_mode,
    "rand with out": lambda x: torch.rand(len(x), 2, out=torch.empty(0)),
    "rand with the global generator": lambda x: torch.rand(len(x), generator=torch.default_generator),
    "truncated normal": lambda x: nn.init.trunc_normal_(torch.empty_like(x), a=-9, b=9),
    "gumbel softmax": functional.gumbel_softmax,
    "poisson": lambda x: torch.poisson(9 * x),
    "categorical": lambda x: distributions.Categorical(torch.arange(1.0, 6)).sample((len(x),)),
    "beta": lambda x: distributions.Beta(2.0, 5.0).sample((len(x),)),
    "gamma": lambda x: distributions.Gamma(3 * x, 1.0).sample(),
    "binomial": lambda x: distributions.Binomial(7, x).sample(),
    "batch second": lambda x: functional.dropout(x[:, :1].expand(-1, 7).T, 0.3).T,
}
ROWS = torch.linspace(0.2, 0.8, 12, dtype=torch.float64)


def drawn(draw, batch, micro, seed=0):
    draws, parts = PerSampleRng(torch.nn.Identity()), []
    for first in range(0, batch, micro):
        torch.manual_seed(seed)
        with draws.of(Samples(first, micro)), unfused_attention_dropout(torch.device("cpu")):
            parts.append(draw(ROWS.repeat(micro, 1)))
    return torch.cat(parts)


def largest_gap_between_distributions(one, other):
    """Kolmogorov and Smirnov's statistic, times the root of the effective size. Above 2.5 it has p < 1e-5."""
    one, other = (values.double().flatten().sort().values for values in (one, other))
    points = torch.cat([one, other]) + 1e-9
    gaps = torch.searchsorted(one, points) / len(one) - torch.searchsorted(other, points) / len(other)
    return gaps.abs().max() * math.sqrt(len(one) * len(other) / (len(one) + len(other)))


def assert_uncorrelated(rows):
    """Within five standard errors, for each pair of rows."""
    rows = rows.flatten(1).double()
    assert (torch.corrcoef(rows) - torch.eye(len(rows))).abs().max() < 5 / math.sqrt(rows.shape[1])


@pytest.mark.parametrize("name", [*COMMON, *RARE])
def test_any_micro_batch_gets_the_same_numbers_of_pytorchs_own_distribution(name):
    draw = (COMMON | RARE)[name]
    whole = drawn(draw, 24, 24)
    for micro in (1, 2, 3, 8):
        torch.testing.assert_close(drawn(draw, 24, micro), whole, atol=1e-15, rtol=0)
    assert not torch.equal(drawn(draw, 24, 24, seed=1), whole)
    torch.manual_seed(0)
    ours, stock = drawn(draw, 3000, 1000), draw(ROWS.repeat(3000, 1))
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    for column in (0, -1):
        assert largest_gap_between_distributions(*(v.reshape(3000, -1)[:, column] for v in (ours, stock))) < 2.5


def all_common_draws(x):
    return torch.cat([draw(x).reshape(len(x), -1).double() for draw in COMMON.values()], 1)


def test_traced_code_draws_what_eager_code_does():
    compiled = torch.compile(all_common_draws, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(drawn(compiled, 8, 2), drawn(all_common_draws, 8, 4), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.oldest
def test_compiled_code_draws_what_eager_code_does_by_sample_and_by_micro_batch(has_gradients):
    def compiled(x):
        return compiler.call("draws", all_common_draws, (x.requires_grad_(has_gradients),), {})

    def seeded(draw):
        torch.manual_seed(0)
        return draw(ROWS.repeat(2, 1))

    compiler = Compiler(is_on=True, cache_tag="-by-sample")
    torch.testing.assert_close(drawn(compiled, 8, 2), drawn(all_common_draws, 8, 4), atol=1e-6, rtol=0)
    compiler = Compiler(is_on=True)
    torch.testing.assert_close(seeded(compiled), seeded(all_common_draws), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.oldest
def test_compiled_code_draws_in_the_order_of_the_source_whatever_the_order_of_use(seed):
    def program(x):
        values = [draw(x) for draw in draws]
        for place in order:
            x = x.sin() + values[place]
        return x

    kinds = ["dropout", "dropout in place", "alpha dropout", "rand_like", "normal_", "uniform_", "bernoulli"]
    choices = random.Random(seed)
    draws, order = [COMMON[kind] for kind in choices.sample(kinds * 2, 14)], choices.sample(range(14), 14)
    results = []
    for run in program, lambda x: Compiler(is_on=True).call("draws", program, (x,), {}):
        torch.manual_seed(0)
        results.append(run(ROWS.repeat(2, 1).requires_grad_(seed % 2 == 0)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), lambda: torch.randn(3, 5), lambda: torch.randperm(12), lambda: torch.rand(1, 1)]
)
def test_a_draw_without_samples_is_shared_by_all_micro_batches(draw):
    rows = torch.cat([drawn(lambda _: draw()[None], 8, micro) for micro in (2, 4)])
    assert (rows == rows[0]).all()
    assert not torch.equal(drawn(lambda _: draw()[None], 2, 2, seed=1)[0], rows[0])


def test_a_generator_of_the_users_is_left_alone():
    def draw(x):
        return torch.rand(len(x), generator=torch.Generator().manual_seed(5))

    assert torch.equal(drawn(draw, 4, 4), draw(torch.ones(4)))


def test_recomputed_attention_has_the_mask_of_the_first_forward():
    layer, gradients = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True).double(), []

    def forward(x):
        return layer(x, x, x, need_weights=False)[0].square()

    for run in (forward, lambda x: checkpoint(forward, x, use_reentrant=False)):

        def gradient(x, run=run):
            return torch.autograd.grad(run(x.requires_grad_().view(-1, 3, 4)).sum(), x)[0]

        gradients.append(drawn(gradient, 4, 2 + 2 * len(gradients)))
    torch.testing.assert_close(*gradients, atol=1e-14, rtol=0)


class Noting(nn.Module):
    """Notes, for each sample, two masks and some noise."""

    def __init__(self, shape_of, notes):
        super().__init__()
        self.weight, self.shape_of, self.notes = nn.Parameter(torch.ones(())), shape_of, notes

    def forward(self, x):
        shape, dim = self.shape_of(len(x))
        ones = torch.ones(shape)
        draws = [functional.dropout(ones, 0.5) - 1, functional.dropout(ones, 0.5) - 1]
        for values in draws + [torch.randn(shape)] * (dim is not None):
            self.notes += [values.flatten()] if dim is None else values.movedim(dim, 0).flatten(1).unbind()
        return x * self.weight


@pytest.mark.parametrize(
    "shape_of",
    [
        lambda size: ((size, 5, 401), 0),
        lambda size: ((5, size, 401), 1),
        lambda size: ((4, size, 501), 1),
        lambda size: ((5, 401), None),
    ],
    ids=["batch first", "batch second", "batch second that reads as first", "rows that are no samples"],
)
def test_draws_are_independent_between_samples_calls_blocks_and_steps(shape_of):
    notes = []
    task = samerun.Task(
        model=lambda: nn.Sequential(*(Noting(shape_of, notes) for _ in range(3))),
        blocks=lambda model: model[:2],
        train_data=torch.ones(8, 1),
        loss=lambda model, batch: model(batch).mean(),
    )
    make_trainer(task, duration="3 steps", batch={"size": 4, "micro": 2}, randomness="sample").fit()
    rows = torch.stack(notes)
    assert len(rows) >= 3 * 2 * 3 * 2
    assert_uncorrelated(rows)
    for shift in (1, 2):  # nor is one the other, moved along
        assert_uncorrelated(torch.stack([row.roll(shift * place) for place, row in enumerate(rows)]))
    assert abs(rows.mean()) < 5 / math.sqrt(rows.numel())


def test_samples_that_are_drawn_in_one_group_are_independent():
    steps = torch.stack([drawn(lambda x: torch.rand(len(x)), 12, 4, seed) for seed in range(400)])
    assert_uncorrelated(steps.T)
    assert all(one != other for one, other in itertools.combinations(steps[0].tolist(), 2))


STORED = {
    "dropout": 115.2127330303594,
    "dropout of a transposed tensor": 116.30863356666467,
    "native dropout": 115.2127330303594,
    "attention": 119.92277616772321,
    "rand": 36.85911612398813,
    "randn": 1.394514404797432,
    "randint": 1483.137143590508,
    "randn_like": -4.074520678157272,
    "normal of tensors": 108.22407897964683,
    "bernoulli": 122.61639821157036,
    "multinomial": 35.828926928408364,
    "gamma": 418.0078095137028,
}
"""A weighted sum of the numbers that version 0.1.0 draws. Stored runs go on with them."""


@pytest.mark.parametrize("name", STORED)
def test_the_numbers_never_change(name):
    values = drawn((COMMON | RARE)[name], 4, 2).double().flatten()
    assert (values * torch.arange(1, len(values) + 1).double().sqrt()).sum() == pytest.approx(STORED[name], rel=1e-5)


def test_the_masks_generator_starts_as_numpys_own():
    generator = random.Random(0)
    for seed in [0, 1, 2**96 - 1, 2**128 - 1, *(generator.getrandbits(128) for _ in range(200))]:
        assert seeded_generator(seed.to_bytes(16, "little")).state == np.random.PCG64DXSM(seed).state


def test_only_random_operators_come_through_python():
    calls, x = [], torch.ones(2, 3, requires_grad=True)
    with PerSampleRng(nn.Identity()).of(Samples(0, 2)):
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        (x @ x.T).tanh().sum()
        quiet = len(calls)
        torch.rand(2)
        sys.setprofile(None)
    assert quiet == 0 and "intercept" in calls


def test_other_threads_and_later_code_draw_as_pytorch_does():
    def draw():
        torch.manual_seed(3)
        results.append(torch.rand(2, 5))

    results = []
    draw()
    with PerSampleRng(nn.Identity()).of(Samples(0, 2)):
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        draw()
    draw()
    assert [torch.equal(result, results[0]) for result in results] == [True, True, False, True]
