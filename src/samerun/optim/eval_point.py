"""Schedule-free optimizers take gradients at one point, and are meant to be scored at another."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from samerun.optim.trainable import Owners
from samerun.tensors.shards import Shard


class EvalPoint:
    def __init__(self, optimizer: Any, owners: Owners) -> None:
        self._optimizer, self.owners = optimizer, owners
        self.training_point: dict[str, Shard] | None = None
        """While the weights are at the other one."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The optimizer's own way back rounds, so each evaluation would change the run. This one keeps a copy."""
        if self.training_point is not None:
            yield
            return
        with self.owners.editing():
            kept = self.training_point = self._copy()
            self._optimizer.eval()
            scored = self._copy()
            self._optimizer.train()
            self._put(scored)
            del scored
        try:
            yield
        finally:
            with self.owners.editing():
                self._put(kept)
            self.training_point = None

    def _copy(self) -> dict[str, Shard]:
        return {name: shard.like(shard.local.detach().clone()) for name, shard in self.owners.stepped.items()}

    @torch.no_grad()
    def _put(self, point: dict[str, Shard]) -> None:
        for name, shard in self.owners.stepped.items():
            shard.local.copy_(point[name].local)
