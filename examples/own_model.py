"""A model of one's own, trained from Python. Both commands give the same run:

python examples/own_model.py
torchrun --standalone --nproc-per-node 2 examples/own_model.py
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import samerun


def quadrants(size: int, seed: int) -> TensorDataset:
    """Points, labelled by whether their two coordinates have the same sign. Every rank must make the same data."""
    points = torch.randn(size, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (points.prod(1) > 0).long())


task = samerun.Task(
    model=lambda: nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2)),
    train_data=quadrants(2000, seed=0),
    val_data=quadrants(500, seed=1),
    criterion=nn.CrossEntropyLoss(),
)
config = samerun.Config(duration="3 epochs", batch={"size": 64, "micro": 16}, optimizer={"lr": 0.03})

trainer = samerun.Trainer(task, config)
trainer.fit()
scores = trainer.evaluate()
if trainer.rank == 0:
    print(f"Validation loss: {scores['val/loss']:.6f}")
