"""Parts from which `Task.layers` is made."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Layer(nn.Module):
    """Computes `compute(hidden, batch, *parts)`. A stage keeps only the `parts`, so it must use no other module."""

    def __init__(self, compute: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self._compute, self.parts = compute, nn.ModuleList(parts)

    def forward(self, hidden: Any, batch: Any) -> Any:
        return self._compute(hidden, batch, *self.parts)


class OncePerBatch(Generic[T]):
    """Under `pp` only the hidden state passes between stages. A stage's first block makes the masks for all."""

    def __init__(self, make: Callable[[Tensor, Mapping[str, Tensor]], T]) -> None:
        self._make = make
        self._latest: tuple[Tensor, T] | None = None

    def __call__(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> T:
        if self._latest is None or self._latest[0] is not batch["tokens"]:
            self._latest = batch["tokens"], self._make(hidden, batch)
        return self._latest[1]
