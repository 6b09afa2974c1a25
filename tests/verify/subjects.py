"""Tasks for `samerun verify` to judge: sound ones, and ones that are broken on purpose."""

import copy
import os
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import samerun
from tests import toys


class Attention(nn.Module):
    """The key's bias has a true gradient of zero, so Adam blows its rounding up."""

    def __init__(self, float32_softmax):
        super().__init__()
        self.embedding = nn.Embedding(toys.VOCABULARY, 8)
        self.query, self.key, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, toys.VOCABULARY)
        self.float32_softmax = float32_softmax

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        scores = self.query(hidden) @ self.key(hidden).mT
        weights = (scores.float() if self.float32_softmax else scores).softmax(-1).to(hidden.dtype)
        return self.head(functional.dropout(weights @ hidden, 0.1, self.training)).mT


class Altered(nn.Module):
    def __init__(self, alter):
        super().__init__()
        self.first, self.last = nn.Linear(5, 7), nn.Linear(7, 3)
        self.alter, self.calls = alter, 0

    def forward(self, inputs):
        return self.alter(self, self.last(torch.tanh(self.first(inputs))))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(5), torch.randint(3, ())


class Unseeded(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.from_numpy(np.random.default_rng().normal(size=5)).float(), index % 3


def altered(alter, **fields):
    return toys.batchnorm_task(model=lambda: Altered(alter), **fields)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def randomness():
    return toys.tied_task(randomness=True, val_data=toys.Sequences(40, seed=1))


def batchnorm():
    return toys.batchnorm_task(dropout=0.1)


def attention(float32_softmax: bool = False):
    return toys.tied_task(model=lambda: Attention(float32_softmax))


def float32_only():
    return altered(lambda _, output: output @ torch.eye(3), val_data=Stream())


def reads_rank():
    return altered(lambda _, output: output * (1 + 1e-9 * int(os.environ.get("RANK", 0))))


def unseeded():
    return altered(lambda _, output: output, train_data=Unseeded())


def hashes():
    return altered(lambda _, output: output * (1 + hash("word") % 2**30 / 2**30))


def counts_calls():
    def alter(model, output):
        model.calls += model.training
        return output * (1 + 1e-9 * model.calls)

    return altered(alter)


def doubles_gradient():
    return altered(lambda _, output: output.detach() + (output - output.detach()) * world_size())


def raises_on_ranks():
    return altered(lambda _, output: output * (1 / (2 - world_size())))


def not_finite():
    return altered(lambda _, output: output * torch.nan)


STEPS_SEEN = []


class Shrinks(samerun.Hook):
    """Keeps its state in the module, which only a fresh process loses."""

    @torch.no_grad()
    def after_step(self, event):
        STEPS_SEEN.append(event.step)
        next(event.model.parameters()).mul_(1 - 1e-15 * len(STEPS_SEEN))


class RefusesFp64(samerun.Hook):
    """Refuses as a layout does."""

    def on_start(self, event):
        if event.trainer.config.precision == "fp64" and world_size() > 1:
            raise samerun.InputError("precision is fp64, which this cannot do.", "precision")


def no_grad_first():
    def loss(model, batch):
        with torch.no_grad():
            model(batch[0])
        return samerun.Mean(functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), (batch[1] >= 0).sum())

    return toys.tied_task(loss=loss)


def deep_and_no_grad_first():
    """Its layers magnify rounding until a gradient in bf16 is mostly that."""

    def model():
        model = toys.TiedModel(depth=8)
        for block in model.blocks:
            nn.init.normal_(block.up.weight, std=2)
            nn.init.normal_(block.down.weight, std=2)
        return model

    return replace(no_grad_first(), model=model)


def lose_last_gradients():
    """Plants a fault in fsdp: the blocks' matrices lose their gradients of a rank's last micro-batch."""
    from samerun.parallel.fsdp import FsdpUnit

    def leave_backward(unit, reduces, is_last, real=FsdpUnit.leave_backward):
        for name, whole in unit.trainable.items():
            if is_last and name.startswith("blocks") and whole.ndim == 2:
                whole.grad = None
        real(unit, reduces, is_last)

    return mock.patch.object(FsdpUnit, "leave_backward", leave_backward)


class LosesGradientsInBf16(samerun.Hook):
    def on_start(self, event):
        self._undo = ExitStack()
        if event.trainer.config.precision == "bf16":
            self._undo.enter_context(lose_last_gradients())

    def on_end(self, event):
        self._undo.close()


def teaching(alter):
    def model():
        model = Altered(alter)
        model.teacher = copy.deepcopy(model.first).requires_grad_(False)
        return model

    return toys.batchnorm_task(model=model)


def with_teacher():
    return teaching(lambda _, output: output)


def float32_with_teacher():
    return teaching(lambda _, output: output @ torch.eye(3))


class Follows(samerun.Hook):
    """Through copies that share the teacher's memory in one process, and not where it is sharded."""

    @torch.no_grad()
    def after_step(self, event):
        for teacher, student in zip(event.model.teacher.parameters(), event.model.first.parameters(), strict=True):
            getattr(teacher, "full_tensor", teacher.detach)().lerp_(
                getattr(student, "full_tensor", student.detach)(), 0.01
            )


class Overshoots(samerun.Hook):
    """On several ranks, it lengthens the second update of one tensor by a tenth."""

    @torch.no_grad()
    def before_forward(self, event):
        self.before = event.model.embedding.weight.clone()

    @torch.no_grad()
    def after_step(self, event):
        if event.step == 2 and world_size() > 1:
            event.model.embedding.weight.lerp_(self.before, -0.1)


class Clock(nn.Module):
    """Takes time steps near 1,000, which bf16 cannot tell apart, as a diffusion model's blocks do."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 3)

    def forward(self, inputs):
        return 5 * self.linear(inputs.sin())


def large_inputs():
    inputs, targets = toys.points(50).tensors
    data = torch.utils.data.TensorDataset(inputs + 1000, targets)
    return toys.batchnorm_task(
        model=lambda: nn.Sequential(Clock()), blocks=lambda model: [model[0]], train_data=data, val_data=None
    )


def jitters():
    def alter(_, output):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # which has no deterministic kernel
        return output * (1 + torch.finfo(output.dtype).eps * np.random.default_rng().integers(-1, 2))

    return altered(alter)
