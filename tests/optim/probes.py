"""The smallest run that shows what the schedules do, and the models that the update is tried on."""

import torch
from torch import nn

import samerun
from tests import toys
from tests.runs import make_trainer


def tiny_task(**fields):
    defaults = {"model": lambda: nn.Linear(1, 1), "train_data": range(10), "loss": lambda model, _: model.weight.sum()}
    return samerun.Task(**defaults | fields)


def logged_values(task=None, **settings):
    """Each value that the steps report, as a list over the run."""
    steps = [step.metrics for step in make_trainer(task or tiny_task(), **{"batch": {"size": 1}} | settings).steps()]
    return {name: [step[name].item() for step in steps] for name in steps[0]}


class Net(nn.Module):
    """A stem, two blocks and a head, with a scalar, a convolution and a matrix large enough to factor."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.1))
        self.position = nn.Parameter(torch.randn(1, 5) / 4)
        self.stem = nn.Conv1d(1, 6, 3)
        self.blocks = nn.Sequential(*[nn.Sequential(nn.Linear(18, 18), nn.LayerNorm(18), nn.Tanh()) for _ in range(2)])
        self.head = nn.Linear(18, 3)

    def forward(self, inputs):
        return self.head(self.blocks(self.stem((inputs * self.gain + self.position).unsqueeze(1)).flatten(1)))


def net_task(**fields):
    return samerun.Task(**{"model": Net, "train_data": toys.points(24), "criterion": nn.CrossEntropyLoss()} | fields)
