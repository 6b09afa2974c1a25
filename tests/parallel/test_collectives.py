"""The hosts wait for each other a fixed number of times in a step, whatever its blocks and micro-batches."""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samerun
from tests import toys
from tests.runs import make_trainer, on_layout


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(toys.points(200))


def build(blocks):
    layers = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(5, 4), *layers, nn.Linear(4, 3))


TASKS = {
    "criterion": {"criterion": nn.CrossEntropyLoss()},
    "batch_loss": {"embed": lambda model, batch: model(batch[0]), "batch_loss": lambda _, z: (z @ z.T).square().mean()},
}


def count(layout, task, blocks, micro, **settings):
    """Of one steady step. What the hosts exchange is integers or pickles; weights and gradients are floats."""
    task = samerun.Task(model=partial(build, blocks), train_data=Stream(), **TASKS[task])
    steps = make_trainer(task, layout=layout, batch={"size": 16, "micro": micro}, **settings).steps()
    for _ in range(5):
        next(steps)
    with ExitStack() as stack:
        names = "all_reduce", "all_gather_object", "broadcast_object_list", "barrier"
        spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in names]
        next(steps)
    sums, *others = (spy.call_args_list for spy in spies)
    return sum((call.args or [call.kwargs["tensor"]])[0].dtype == torch.int64 for call in sums) + sum(map(len, others))


@pytest.mark.parametrize(
    ("layout", "task", "settings", "most"),
    [
        ("ddp=2", "criterion", {}, 3),
        ("zero=2", "criterion", {}, 3),
        ("fsdp=2", "criterion", {}, 3),
        ("pp=2", "criterion", {}, 3),
        ("ddp=2", "criterion", {"exact": True}, 3),
        ("fsdp=2", "criterion", {"exact": True}, 4),
        ("fsdp=2", "batch_loss", {}, 6),
        ("deepspeed=2", "criterion", {"precision": "fp32", "parallel": {"deepspeed_stage": 3}}, 3),
    ],
)
def test_blocking_collectives_grow_with_neither_blocks_nor_micro_batches(layout, task, settings, most):
    def counts():
        return [count(layout, task, blocks, micro, **settings) for blocks, micro in [(2, 4), (5, 2)]]

    for small, large in on_layout(layout, counts):
        assert 0 < small == large <= most
