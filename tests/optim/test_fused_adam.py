"""Calling Adam's fused kernel directly, against the optimizer's own `step`."""

import random

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samerun.optim.fused_adam import FusedAdam
from tests.optim.probes import net_task
from tests.runs import train


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True, "eps": 0.1}])
def test_weights_and_state_have_the_same_bits_through_skips_and_unused_parameters(kind, options):
    def run(is_direct):
        torch.manual_seed(0)
        chance, direct_steps = random.Random(0), 0
        tensors = [torch.randn(shape) for shape in [(3, 40), (5,), (), (2, 2)]]
        groups = [{"params": tensors[:2], "weight_decay": 0.3}, {"params": []}, {"params": tensors[2:]}]
        optimizer = kind(groups, fused=True, **options)
        direct = FusedAdam.of(optimizer)
        for _ in range(40):
            for tensor in tensors:
                tensor.grad = torch.randn_like(tensor) if chance.random() < 0.9 else None
            for group in optimizer.param_groups:
                group.update(lr=chance.random() / 10, betas=(0.9, chance.uniform(0.9, 1)))
            optimizer.found_inf = torch.tensor(float(chance.random() < 0.2))
            optimizer.grad_scale = chance.choice([None, torch.tensor(3.0)])
            if is_direct and direct.step(optimizer.grad_scale, optimizer.found_inf):
                direct_steps += 1
            else:
                optimizer.step()
        assert 10 < direct_steps < 39 or not is_direct
        return tensors, [optimizer.state[tensor] for tensor in tensors]

    torch.testing.assert_close(run(is_direct=True), run(is_direct=False), atol=0, rtol=0)


@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_hook_on_all_optimizers_sees_every_step(register):
    calls = []
    with register(lambda *_: calls.append(1)):
        train(net_task(), duration="4 steps")
    assert len(calls) == 4


def test_it_serves_only_fused_adam_on_one_kind_of_tensor():
    tensors = [torch.ones(1), torch.ones(1, dtype=torch.float64)]
    assert FusedAdam.of(torch.optim.AdamW(tensors, fused=True)) is None
    assert FusedAdam.of(torch.optim.AdamW(tensors[:1])) is None
    assert FusedAdam.of(torch.optim.SGD(tensors[:1], fused=True)) is None
