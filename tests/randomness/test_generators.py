"""The caller's generators go on as if samerun had never used them."""

import random

import numpy as np
import pytest
import torch

from samerun.device.randomness import Generators


@pytest.fixture(autouse=True)
def numpys_own_generator():
    own = np.random.get_bit_generator()
    yield
    np.random.set_bit_generator(own)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_borrowing_changes_no_later_draw_wherever_it_happens(kind):
    # Normal numbers come in pairs, and the twister refills every 624 words: both are state to keep.
    draws = [np.random.randn, np.random.rand, lambda: np.random.rand(97).sum(), lambda: random.gauss(0, 1)]
    chosen = random.Random(0).choices([*draws, lambda: torch.randn(()).item()], k=400)

    def drawn(borrows):
        np.random.set_bit_generator(kind(1))
        random.seed(1)
        torch.manual_seed(1)
        generators = Generators(0)
        for number, draw in enumerate(chosen):
            if borrows:
                with generators.forked():
                    generators.seed(number)
                    draw()
            yield draw()

    assert list(drawn(borrows=True)) == list(drawn(borrows=False))


def test_keyed_draws_do_not_depend_on_the_callers_kind_of_generator():
    def drawn(kind):
        np.random.set_bit_generator(kind(1))
        np.random.randn()  # which leaves a second one over
        generators = Generators(0)
        for key in range(3):
            with generators.forked():
                generators.seed(key)
                yield np.random.randn()

    assert list(drawn(np.random.PCG64)) == list(drawn(np.random.MT19937))
    assert len(set(drawn(np.random.PCG64))) == 3
