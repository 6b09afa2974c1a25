"""A step's shortcuts change no bit, and its blocking collectives are few."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

import samerun
from samerun.device.randomness import Generators, digest
from tests.runs import make_trainer


def _samples(count=48):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (count,), generator=generator)
    labels[::5] = -100
    return list(zip(torch.randn(count, 4, generator=generator), labels, strict=True))


def _model(blocks=1, norm=nn.Identity):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), norm(4), nn.Tanh()) for _ in range(blocks)), nn.Linear(4, 3))


def _cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def _squares(model, batch):
    return model(batch[0]).square().mean()


@pytest.mark.parametrize("loss", [_cross_entropy, _squares])
def test_a_hook_that_reads_the_loss_changes_no_bit(loss):
    class Reading(samerun.Hook):
        def after_loss(self, event):
            assert event.terms["loss"].total.dtype == torch.float64

    def trained(*hooks):
        task = samerun.Task(model=_model, train_data=_samples(), loss=loss)
        trainer = make_trainer(task, hooks, duration="7 steps", precision="fp32", batch={"size": 21, "micro": 7})
        losses = [step.metrics["loss"].item() for step in trainer.steps()]
        return losses, [tensor.tolist() for tensor in trainer.weights().values()]

    assert trained() == trained(Reading())


def test_seeding_gives_what_the_libraries_own_functions_give():
    def drawn():
        return torch.rand(()).item(), np.random.randn(), random.gauss(0, 1), random.random()

    generators, bits = Generators(3), digest(3, "step", 7)
    with generators.forked():
        drawn()  # which leaves a second normal number cached
        generators.seed("step", 7)
        ours = drawn()
        torch.manual_seed(bits % 2**64)
        np.random.seed((bits >> 64) % 2**32)
        random.seed(bits >> 96)
        assert ours == drawn()


def test_an_update_that_draws_does_not_depend_on_the_micro_batches():
    def drawn(micro):
        numbers, task = [], samerun.Task(model=_model, train_data=_samples(), loss=_squares)
        with register_optimizer_step_pre_hook(lambda *_: numbers.append(torch.rand(()).item())):
            make_trainer(task, duration="3 steps", batch={"size": 12, "micro": micro}).fit()
        return numbers

    assert drawn(6) == drawn(4)
    assert len(set(drawn(6))) == 3
