"""Detects a forward that changes a parameter. Several data ranks would not give one process's result then."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from samerun.internals.core import parameter_slots, storage_id, version_of
from samerun.model.forwards import Forward
from samerun.tensors.proxies import Proxy

Place = tuple[str, dict[str, Any], str]
"""A parameter's name, and where its module holds it."""
_Reading = tuple[Place, Tensor, tuple[int, int], str | None]


class Writes:
    """Most writes show in a tensor's version or storage, at no cost. One through `data` shows only in its values."""

    def __init__(self) -> None:
        self.is_on = False
        self.is_thorough = False
        """Whether to compare values too, which costs a GPU sync."""
        self.changed: set[str] = set()
        self._idle: set[str] = set()
        """The parameters that were written to but kept their values so far, as under a clamp."""
        self._included: list[_Reading] | None = None

    @contextmanager
    def watching(self, places: Iterable[Place], takes_more: bool = False) -> Iterator[None]:
        """`places` must stay gathered throughout. With `takes_more`, it also watches what `include` is given."""
        readings, outer = self._read(places), self._included
        self._included = readings if takes_more else outer
        try:
            yield
        finally:
            self._included = outer
        for (name, slots, key), tensor, marks, values in readings:
            is_written = slots[key] is not tensor or _marks(tensor) != marks
            if values is not None and values == digest(slots[key]):
                self._idle |= {name} if is_written else set()
            elif is_written or values is not None:
                self.changed.add(name)

    def include(self, places: Iterable[Place]) -> None:
        """Also watch parameters that have just been gathered, and stay so for the rest of the forward."""
        if self._included is not None:
            self._included += self._read(places)

    def _read(self, places: Iterable[Place]) -> list[_Reading]:
        return [
            (place, tensor, _marks(tensor), digest(tensor) if self.is_thorough or place[0] in self._idle else None)
            for place in (places if self.is_on else ())
            if not isinstance(tensor := place[1][place[2]], Proxy)
        ]

    def around(self, places: list[Place], forward: Forward) -> Forward:
        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            with self.watching(places):
                return forward(*args, **kwargs)

        return watched_forward


def places_of(model: nn.Module) -> dict[nn.Module, list[Place]]:
    """The places of each module's own parameters."""
    return {
        module: [
            (f"{prefix}.{key}".lstrip("."), slots, key)
            for slots in [parameter_slots(module)]
            for key, tensor in slots.items()
            if tensor is not None
        ]
        for prefix, module in model.named_modules()
    }


def _marks(tensor: Tensor) -> tuple[int, int]:
    return version_of(tensor), storage_id(tensor)


@torch.no_grad()
def digest(tensor: Any) -> str:
    values = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if not (type(values) in (Tensor, nn.Parameter) and (values.is_floating_point() or values.is_complex())):
        return ""
    bits = (torch.view_as_real(values) if values.is_complex() else values).detach()
    # In parts, since a sum first copies its integers to 64 bits.
    parts = bits.view(_INTEGERS[bits.element_size()]).flatten().split(_VALUES_A_SUM)
    return repr(torch.stack([part.sum() for part in parts]).sum().item())


_VALUES_A_SUM = 2**20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
