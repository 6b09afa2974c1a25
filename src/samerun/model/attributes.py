"""Module state outside `state_dict`: plain attributes, non-persistent buffers, and a criterion's buffers.

Whatever has changed since the build is saved in checkpoints. A few forwards are watched to find the two exceptions:
a value that each forward overwrites before reading it, and a large cache that is made once and then only read.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

from samerun.errors import InputError
from samerun.internals.core import buffer_slots, hook_count, is_compiled, unsaved_buffers
from samerun.model import values
from samerun.model.values import ABSENT, OPAQUE

_SMALL_BYTES = 2**16
"""A cache up to this size is saved like any other state, which is always safe."""
_MODULE_FIELDS = frozenset([*vars(nn.Module()), "forward"])
_DEEPSPEED_PREFIXES = "ds_", "_ds_", "applied_pre_backward"


class Slot(NamedTuple):
    module: nn.Module
    key: str

    @property
    def holder(self) -> dict[str, Any]:
        buffers = buffer_slots(self.module)
        return buffers if self.key in buffers else vars(self.module)

    @property
    def value(self) -> Any:
        return self.holder.get(self.key, ABSENT)

    def assign(self, value: Any) -> None:
        _put(self.holder, self.key, value)


def _put(holder: dict[str, Any], key: str, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


@dataclass
class _History:
    """What the watched forwards have done with an attribute since it first changed."""

    forwards: frozenset[int] = frozenset()
    """The numbers of the watched forwards that have changed it."""
    is_read: bool = False
    """A forward has read the value that was there before it."""
    is_overwritten: bool = False
    """A forward has replaced that value without reading it."""
    is_kept: bool = False
    """A forward has left it as it was, or has made it smaller."""
    is_updated: bool = False
    """Its values have changed while its shape stayed."""


class Attributes:
    def __init__(self, model: nn.Module, compiles: bool, may_undo: bool) -> None:
        self._model, self._is_compiled, self._may_undo = model, compiles, may_undo
        self._names: dict[nn.Module, str] = {}
        self._outside: set[nn.Module] = set()
        self._built: dict[Slot, Any] = {}
        self._latest: dict[Slot, Any] = {}
        """Copies on the CPU, as of the last `_refresh`."""
        self._originals: dict[Slot, Any] = {}
        """The objects that the modules were built with, which other code may hold too."""
        self._histories: dict[Slot, _History] = defaultdict(_History)
        self._hooks: dict[nn.Module, int] = {}
        self._forwards = 0
        self._loaded: dict[Slot, Any] = {}
        self._expected: dict[Slot, values.Excerpt] = {}
        """The caches that the resumed checkpoint has left out."""

    def start(self, losses: Mapping[str, nn.Module]) -> None:
        """Record the initial values of the sharded model, and of the task's losses that are modules."""
        metric = getattr(sys.modules.get("torchmetrics"), "Metric", ())  # a step fills and empties these itself
        for prefix, root in {"model": self._model, **losses}.items():
            for name, module in root.named_modules(prefix=prefix):
                self._is_compiled |= is_compiled(module)
                if not isinstance(module, metric):
                    self._names.setdefault(module, name)
        self._outside = self._names.keys() - set(self._model.modules())
        self._hooks = {module: hook_count(module) for module in self._names}
        self._originals = {slot: slot.value for slot in self._slots(self._names) if values.is_mutable(slot.value)}
        self._built = {slot: values.copy_of(slot.value, "cpu") for slot in self._slots(self._names)}
        self._latest = dict(self._built)

    def name_of(self, slot: Slot) -> str:
        return f"{self._names[slot.module]}.{slot.key}"

    def buffers(self) -> dict[str, Slot]:
        """The buffers that the modules were built with."""
        return {self.name_of(slot): slot for slot in self._originals if slot.key in buffer_slots(slot.module)}

    def mark(self, modules: Iterable[nn.Module] | None = None) -> Callable[[], None]:
        """Returns a function that restores the present values.

        Once a forward has been watched, it covers only the modules that were seen to change.
        """
        known = {slot.module for slot in self._histories} if self._forwards else self._names.keys()
        if not (known and self._may_undo):
            return lambda: None
        marked = [module for module in modules or known if module in known]
        objects = {slot: slot.value for slot in self._slots(marked) if not self._is_overwritten(slot)}
        changing = [slot for slot in (self._histories if self._forwards else objects) if slot in objects]
        copies = {slot: values.copy_of(objects[slot]) for slot in changing if not self._is_table(slot)}

        def undo() -> None:
            for slot in {*objects, *(slot for slot in self._slots(marked) if not self._is_overwritten(slot))}:
                old, new = objects.get(slot, ABSENT), slot.value
                if new is not old and values.is_data(old) and values.is_data(new) and not self._is_hook_flag(slot):
                    slot.assign(old)
            for slot, copy in copies.items():
                if copy is not OPAQUE and values.is_mutable(objects[slot]) and not values.equal(objects[slot], copy):
                    values.overwrite(objects[slot], values.copy_of(copy))

        return undo

    @contextmanager
    def watching(self, every_tensor: bool) -> Iterator[None]:
        """Enter it around a forward to record what that reads and writes. It costs a GPU sync.

        Reads are recorded for attributes that have changed before, and with `every_tensor` for all tensors too.
        """
        self._refresh()
        slots = {*self._histories, *(s for s, v in self._built.items() if every_tensor and torch.is_tensor(v))}
        found = {slot: slot.value for slot in slots if values.is_data(slot.value)}
        before = dict(self._latest)
        with _recording_reads({} if self._is_compiled else found) as read:  # the compiler would trace the probes
            yield
        self._forwards += 1
        changed = self._refresh()
        for slot, history in self._histories.items():
            old, is_replaced = before.get(slot, ABSENT), slot in found and slot.value is not found[slot]
            if slot in changed:
                history.forwards |= {self._forwards}
            history.is_read |= slot in read or (slot in changed and slot in found and not is_replaced)
            history.is_overwritten |= is_replaced and slot not in read and not self._is_compiled
            history.is_kept |= slot not in changed or values.size_of(self._latest[slot]) < values.size_of(old)
        for slot in changed & self._expected.keys():
            if values.contradicts(self._expected.pop(slot), slot.value):
                raise InputError(
                    f"{self.name_of(slot)} was made once and then only read, so the checkpoint left it out as a cache. "
                    "But it has now been made with other values.\nRegister it as a buffer, which may start as None, "
                    "and start a new run."
                )

    def carried(self) -> dict[str, Any]:
        """The tensors and floats that one forward hands to the next."""
        self._refresh()
        return {
            self.name_of(slot): self._latest[slot]
            for slot, history in self._histories.items()
            # Transformers' dynamic rotary tables keep their shape, and follow the longest row.
            if history.is_read and values.is_numeric(self._latest[slot]) and not hasattr(slot.module, "rope_type")
        }

    def moving_buffers(self) -> set[str]:
        """The names of the buffers that several watched forwards have updated, and none has left unchanged."""
        histories = {name: self._histories.get(slot, _History()) for name, slot in self.buffers().items()}
        return {name for name, seen in histories.items() if len(seen.forwards) > 1 and not seen.is_kept}

    def state(self) -> dict[str, dict[str, Any]]:
        """What to save, by name: each value, and how to restore it. For a cache, only an excerpt to check against."""
        self._refresh()
        changed = [
            slot
            for slot in self._histories
            if slot in self._loaded or not values.equal(self._latest[slot], self._built.get(slot, ABSENT))
        ]
        caches = self._caches(changed)
        entries: dict[str, dict[str, Any]] = {}
        for slot in changed:
            value = self._latest[slot]
            if slot in caches and torch.is_tensor(value):
                entries[self.name_of(slot)] = {"excerpt": values.excerpt(value)}
            elif not (slot in caches or value is OPAQUE or self._is_kept_output(slot) or self._is_hook_flag(slot)):
                entries[self.name_of(slot)] = ({} if value is ABSENT else {"value": value}) | {
                    "in_place": slot.value is self._originals.get(slot, ABSENT),
                    "on_device": values.is_on_device(slot.value),
                    "is_buffer": slot.key in buffer_slots(slot.module),
                }
        return entries

    def inherited(self) -> set[str]:
        """The names of the values that are unchanged since `load`, such as those of another pipeline stage."""
        return {self.name_of(slot) for slot, value in self._loaded.items() if self._latest[slot] is value}

    def load(self, entries: Mapping[str, Mapping[str, Any]], device: torch.device) -> None:
        modules = {name: module for module, name in self._names.items()}
        for name, entry in entries.items():
            prefix, _, key = name.rpartition(".")
            if prefix not in modules or getattr((slot := Slot(modules[prefix], key)).value, "is_meta", False):
                continue  # the code has changed, or another stage of a pipeline holds it
            if "excerpt" in entry:
                self._expected[slot] = entry["excerpt"]
                continue
            value = (
                values.copy_of(entry["value"], device if entry["on_device"] else None) if "value" in entry else ABSENT
            )
            if entry["in_place"] and values.is_alike(slot.value, value):
                values.overwrite(slot.value, value)
            elif entry["is_buffer"] and slot.value is ABSENT and isinstance(value, torch.Tensor | None):
                slot.module.register_buffer(key, value, persistent=slot.module in self._outside)
            else:
                slot.assign(value)
            self._loaded[slot] = self._latest[slot] = values.copy_of(value, "cpu")
            self._histories[slot] = _History()

    @contextmanager
    def replaced(self, entries: Mapping[str, Mapping[str, Any]], device: torch.device) -> Iterator[None]:
        """As a new model after `load`, for a while. The present objects are only set aside, and stay as they are."""
        modules = {name: module for module, name in self._names.items()}
        # What a checkpoint lacks was still as it was built.
        wanted = self.state() | {name: {**entry, "is_saved": True} for name, entry in entries.items()}
        with ExitStack() as stack:
            for name, entry in wanted.items():
                prefix, _, key = name.rpartition(".")
                if prefix not in modules or "excerpt" in entry:
                    continue
                slot = Slot(modules[prefix], key)
                value = entry.get("value", ABSENT) if "is_saved" in entry else self._built.get(slot, ABSENT)
                if value is not OPAQUE and not getattr(slot.value, "is_meta", False):
                    stack.callback(_put, slot.holder, key, slot.value)
                    place = device if entry["on_device"] else None
                    slot.assign(value if value is ABSENT else values.copy_of(value, place))
            yield

    def _slots(self, modules: Iterable[nn.Module]) -> Iterator[Slot]:
        for module in modules:
            keys = [key for key in vars(module).keys() - _MODULE_FIELDS if not key.startswith(_DEEPSPEED_PREFIXES)]
            for key in (*keys, *(buffer_slots(module) if module in self._outside else unsaved_buffers(module))):
                yield Slot(module, key)

    def _refresh(self) -> set[Slot]:
        """Update `_latest`, and return the slots that have changed."""
        changed = set()
        for slot in {*self._latest, *self._slots(self._names)}:
            old, value = self._latest.get(slot, ABSENT), slot.value
            if value is not old and not values.equal(value, old) and (new := values.copy_of(value, "cpu")) is not old:
                self._latest[slot] = new
                self._histories[slot].is_updated |= values.has_same_shapes(new, old)
                self._histories[slot].is_read |= value is self._originals.get(slot, OPAQUE)  # changed in place
                changed.add(slot)
        return changed

    def _is_overwritten(self, slot: Slot) -> bool:
        return (history := self._histories.get(slot)) is not None and history.is_overwritten and not history.is_read

    def _is_kept_output(self, slot: Slot) -> bool:
        """A tensor that a module keeps of its last forward, such as attention weights."""
        return self._is_overwritten(slot) and values.size_of(self._latest[slot]) > 0

    def _is_table(self, slot: Slot) -> bool:
        """Whether a forward has made it, and it is either large and constant, or of a type that cannot be saved."""
        history, value = self._histories.get(slot, _History()), self._latest.get(slot)
        if value is OPAQUE:
            return bool(history.forwards) and not values.is_data(slot.value)
        is_constant = history.is_kept and not history.is_updated
        return bool(history.forwards) and is_constant and values.size_of(value) > _SMALL_BYTES

    def _caches(self, changed: Collection[Slot]) -> set[Slot]:
        """The tables, and the lengths or flags by which a module knows that it has built them.

        Neither is saved, so the first forward after a resume builds both again.
        """
        caches: set[Slot] = set()
        tables = {slot for slot in changed if self._is_table(slot)}
        for module in {slot.module for slot in tables}:
            own = {slot for slot in tables if slot.module is module}
            made_in = frozenset[int]().union(*(self._histories[slot].forwards for slot in own))
            companions = {
                slot
                for slot in changed
                if slot.module is module and slot not in own and not self._is_overwritten(slot)
                if (history := self._histories[slot]).is_kept and history.forwards and history.forwards <= made_in
            }
            lengths = {slot for slot in companions if type(self._latest[slot]) in (int, tuple, torch.Size)}
            if any(self._latest[slot] is OPAQUE for slot in own):
                caches |= own | lengths | {slot for slot in companions if type(self._latest[slot]) is bool}
            elif all(slot in lengths or self._latest[slot] is OPAQUE for slot in companions):
                caches |= own | lengths  # any other companion might be state, or might mark the table as built
        return caches

    def _is_hook_flag(self, slot: Slot) -> bool:
        """Whether it is a flag that came with new hooks, as in Transformers. The hooks are not saved, so nor is it."""
        if slot.value is not True or slot in self._built:
            return False
        return any(hook_count(inner) > self._hooks.get(inner, 0) for inner in slot.module.modules())


@contextmanager
def _recording_reads(found: Mapping[Slot, Any]) -> Iterator[set[Slot]]:
    """Yields the slots that get read while they still hold these objects. Temporary properties record the reads."""
    read: set[Slot] = set()

    def recording(key: str, default: Any) -> property:
        def get(module: nn.Module) -> Any:
            if (value := (slot := Slot(module, key)).value) is ABSENT and default is ABSENT:
                raise AttributeError(key)  # so that nn.Module looks among its parameters
            # An assignment to a buffer asks whether there is one already.
            if value is found.get(slot, OPAQUE) and sys._getframe(1).f_code.co_name != "register_buffer":
                read.add(slot)
            return default if value is ABSENT else value

        def put(module: nn.Module, value: Any = ABSENT) -> None:
            Slot(module, key).assign(value)

        return property(get, put, put)

    with ExitStack() as stack:
        defaults = {(type(module), key): getattr(type(module), key, ABSENT) for module, key in found}
        for (kind, key), default in defaults.items():
            if not hasattr(default, "__get__"):
                stack.enter_context(mock.patch.object(kind, key, recording(key, default), create=True))
        yield read
