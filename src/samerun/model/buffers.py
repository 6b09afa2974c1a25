"""A model's persistent buffers by name, and temporary copies for forwards that must not change them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from samerun.internals.core import buffer_slots
from samerun.model.attributes import Attributes, Slot
from samerun.model.catalog import place_of


class Buffers:
    """Each access looks them up again, since a forward may assign a new tensor. A buffer may be None."""

    def __init__(
        self, model: nn.Module, names: Iterable[str], attributes: Attributes, aliases: Mapping[str, str] | None = None
    ) -> None:
        """`preserved` covers `attributes` too."""
        self._model, self.attributes = model, attributes
        self.unsaved: set[str] = set()
        """The names that are not in the model's `state_dict`. `attributes` preserves those."""
        self._places: dict[str, list[tuple[dict[str, Tensor | None], str]]] = {}
        for name in names:
            self.add(name)
        for alias, name in (aliases or {}).items():
            if name in self._places:
                self.add(name, alias)
        self.assign(self.values())  # moving to a GPU unties buffers

    def add(self, name: str, alias: str | None = None) -> None:
        module, attribute = place_of(self._model, alias or name)
        self._places.setdefault(name, []).append((buffer_slots(module), attribute))

    def include(self, name: str, slot: Slot) -> None:
        self._places[name] = [(slot.holder, slot.key)]
        self.unsaved.add(name)

    def exclude(self, name: str) -> None:
        del self._places[name]

    def values(self) -> dict[str, Tensor | None]:
        return {name: slots.get(key) for name, ((slots, key), *_) in self._places.items()}

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.values().items() if tensor is not None}

    def copies(self) -> dict[str, Tensor | None]:
        return clones({name: value for name, value in self.values().items() if name not in self.unsaved})

    def assign(self, values: Mapping[str, Tensor | None]) -> None:
        for name, value in values.items():
            for slots, key in self._places[name]:
                slots[key] = value

    @contextmanager
    def replaced(self, copies: Mapping[str, Tensor | None]) -> Iterator[None]:
        """Swap these in meanwhile. Copying the old values back instead would invalidate tensors saved for backward."""
        originals = {name: value for name, value in self.values().items() if name in copies}
        self.assign(copies)
        try:
            yield
        finally:
            self.assign({name: value for name, value in originals.items() if name in self._places})

    @contextmanager
    def preserved(self) -> Iterator[Callable[[], None]]:
        """Forwards inside it change only copies. Yields a function that resets those between two forwards."""
        copies, undo_attributes = self.copies(), self.attributes.mark()
        originals = {name: tensor for name, tensor in self.tensors().items() if name in copies}

        def undo() -> None:
            for name, original in originals.items():
                copy = copies[name]
                if copy is None or (copy.shape, copy.dtype) != (original.shape, original.dtype):
                    copies[name] = original.clone()
            for dtype in {original.dtype for original in originals.values()}:
                names = [name for name, original in originals.items() if original.dtype == dtype]
                torch._foreach_copy_([cast(Tensor, copies[n]) for n in names], [originals[n] for n in names])
            self.assign(copies)
            undo_attributes()

        try:
            with self.replaced(copies):
                yield undo
        finally:
            undo_attributes()


def clones(values: Mapping[str, Tensor | None]) -> dict[str, Tensor | None]:
    return {name: None if value is None else value.clone() for name, value in values.items()}
