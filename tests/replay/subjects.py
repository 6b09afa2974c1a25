"""Small tasks with something planted in them."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun

BATCH, STEP, PLACE = 12, 14, 7
BAD = (STEP - 1) * BATCH + PLACE
"""The index of the planted sample, which an unshuffled run reads at `STEP`."""
SETTINGS = {"duration": "16 steps", "batch": {"size": BATCH, "micro": 3}, "data": {"shuffle": False}}


class Root(nn.Module):
    """Finite at zero, where its gradient is not."""

    def forward(self, hidden):
        return hidden + (hidden[:, :1] * (samerun.current().step != STEP)).square().sqrt() * 0.01


class Relu(nn.Module):
    def forward(self, hidden):
        return hidden.relu() if torch.distributed.is_initialized() else hidden.relu_()  # PyTorch's tp refuses that


class Loud(nn.Module):
    """Overflows in one step."""

    def forward(self, hidden):
        return hidden * 1e30 * 1e30 if samerun.current().step == STEP else hidden


def model(middle=nn.Identity):
    def block(middle):
        return nn.Sequential(nn.Linear(6, 8), Relu(), nn.Linear(8, 6), middle())

    return nn.Sequential(nn.Linear(5, 6), block(nn.Identity), block(middle), nn.Linear(6, 2))


def data(bad_target=None, bad_input=None):
    inputs = torch.randn(BATCH * 20, 5, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :2].tanh()
    if bad_target is not None:
        targets[BAD] = bad_target
    if bad_input is not None:
        inputs[BAD] = bad_input
    return torch.utils.data.TensorDataset(inputs, targets)


def task(middle=nn.Identity, bad_target=None, bad_input=None, **fields):
    own = {
        "model": lambda: model(middle),
        "train_data": data(bad_target, bad_input),
        "criterion": nn.MSELoss(),
        "tensor_plan": lambda model: {"[12].0": ColwiseParallel(), "[12].2": RowwiseParallel()},
    }
    return samerun.Task(**own | fields)


class Flip(samerun.Hook):
    """Changes one weight after a step, as faulty hardware would."""

    def __init__(self, step, by):
        self._step, self._by = step, by

    def after_step(self, event):
        if event.step == self._step:
            event.model[0].weight.data[0, 0] += self._by


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
