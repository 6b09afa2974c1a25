"""Refuses what the user's code does to parameters, or with collectives, where a layout cannot follow it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.config.layout import ParallelDims
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.internals.core import collectives_so_far, storage_id
from samerun.model.build import Model
from samerun.model.writes import digest, places_of
from samerun.tensors.proxies import Proxy

_REMEDY = "Make the change in a hook's after_step, keep the value in a buffer, or use teachers."

Repeat = Callable[[Callable[[], list[str]]], list[str]]
"""Runs one more forward that leaves no trace, and calls the function before it is undone."""


class Guards:
    def __init__(
        self, model: Model, dims: ParallelDims, gathered: Collection[str], world: World, has_old_training: bool
    ) -> None:
        """`gathered` are the parameters of which a forward gets a copy. A stored run goes on with what it has done."""
        self.watches_passes = bool(dims.data_ranks > 1 or dims.fsdp or dims.deepspeed)
        self._refuses_in_training = not has_old_training
        self._model, self._writes, self._dims, self._world = model, model.writes, dims, world
        self._gathered, self._data_ranks, entries = gathered, dims.data_ranks, model.catalog.entries
        self._own = {name: t for name, t in model.module.named_parameters() if name in entries and not t.is_meta}
        self._frozen = [(name, tensor) for name, tensor in self._own.items() if not entries[name].is_trainable]
        self._split = [(name, t, storage_id(t)) for name, t in self._own.items() if hasattr(t, "device_mesh")]
        self._find_places()
        self._replicas: set[str] = set()
        """Whole parameters that a forward has changed."""
        self._allowed_collectives = 0

    @contextmanager
    def watching(self, is_thorough: bool, repeat: Repeat) -> Iterator[None]:
        """Around a phase's passes, if it `watches_passes`. `is_thorough` allows a GPU sync and collectives."""
        self._writes.is_on, self._writes.is_thorough = True, is_thorough
        try:
            with self._writes.watching(self._whole), self._counting_collectives(self._refuses_in_training):
                yield
        finally:
            self._writes.is_on = False
        if (changed := self._check_writes(is_thorough)) and self._data_ranks > 1 and self._refuses_in_training:
            self._require_no_further_change(changed, repeat)
        self._replicas |= changed.keys()

    def watching_evaluation(self) -> AbstractContextManager[None]:
        return self._counting_collectives(refuses=not self._model.has_old_defaults)

    @contextmanager
    def _counting_collectives(self, refuses: bool) -> Iterator[None]:
        """Those of the default group. The layouts' own use other groups."""
        self._allowed_collectives = self._collectives()
        yield
        if refuses and self._collectives() != self._allowed_collectives:
            raise InputError(
                "The model or loss calls a collective of torch.distributed, so the result would depend on the number "
                "of ranks.\nRemove it, or turn the library's own synchronisation off. Then, to divide by a count of "
                "the whole batch, return samerun.Mean(total, count); to gather embeddings, give Task.embed and "
                "Task.batch_loss; to average statistics, keep them in a buffer and set buffers: averaged."
            )

    @contextmanager
    def allowing_collectives(self) -> Iterator[None]:
        """For a hook, whose collectives are no part of the loss."""
        before = self._collectives()
        yield
        self._allowed_collectives += self._collectives() - before

    def _collectives(self) -> int:
        return collectives_so_far(dist.group.WORLD) if self._data_ranks > 1 else 0

    def reachable(self) -> list[tuple[str, Tensor]]:
        """The parameters, and the gathered copies that now stand for them. Touching a proxy would gather it."""
        names = {id(tensor): name for name, tensor in self._own.items()}
        copies = [
            (names[id(tensor)], copy)
            for slots, key, tensor in self._places
            if (copy := slots.get(key, tensor)) is not tensor and not isinstance(copy, Proxy | None) and copy.is_leaf
        ]
        return [*self._own.items(), *copies]

    def _require_no_further_change(self, changed: dict[str, Tensor], repeat: Repeat) -> None:
        """A rank makes the change once for each of its own micro-batches. For a clamp, that is as good as once."""
        before = {name: tensor.detach().clone() for name, tensor in changed.items()}

        def moved() -> list[str]:
            return [
                name
                for name, tensor in changed.items()
                if not torch.allclose(tensor, before[name], rtol=4 * torch.finfo(tensor.dtype).eps, atol=0)
            ]

        dims = self._dims
        needs_other_ranks = dims.shares_passes or dims.pp
        if names := sorted(changed) if needs_other_ranks else repeat(moved):
            raise InputError(
                f"The forward changes the parameter {listing(names, 4)}. Each rank would do that once for each of its "
                f"own micro-batches, so the result would depend on the layout.\n{_REMEDY}"
            )

    def _find_places(self) -> None:
        """A hook may move a parameter, as pruning does, but another object must not take its name."""
        places = [place for own in places_of(self._model.module).values() for place in own]
        if replaced := [name for name, slots, key in places if slots[key] is not self._own.get(name, slots[key])]:
            raise InputError(
                f"The parameter {listing(replaced, 4)} was replaced by another object, which would be neither "
                "trained nor saved. Change it in place, with copy_ or load_state_dict."
            )
        names = {tensor: name for name, tensor in self._own.items()}
        self._places = [(slots, key, slots[key]) for _, slots, key in places if slots[key] in names]
        # The others are watched by the layout that gathers them.
        self._whole = [(names[t], slots, key) for slots, key, t in self._places if names[t] not in self._gathered]
        if moved := set(self._gathered) - {name for name, _, _ in places}:
            raise InputError(
                f"The parameter {listing(sorted(moved), 4)} was renamed or removed, which {self._dims} cannot "
                "follow. Do that in the function that builds the model."
            )

    def check_parameters(self, is_thorough: bool) -> None:
        """Before a phase's passes: whether a hook has replaced or unfrozen one."""
        if is_thorough or [key for slots, key, tensor in self._places if slots.get(key) is not tensor]:
            self._find_places()
        if self._frozen and (unfrozen := [name for name, tensor in self._frozen if tensor.requires_grad]):
            raise InputError(
                f"requires_grad was turned on for {listing(unfrozen, 4)}, which started frozen, and so has no place in "
                "the optimizer.\nBuild the model with it on, and set optimizer.groups: [{match: ..., start: ...}]."
            )
        if self._split and (assigned := [name for name, t, storage in self._split if storage_id(t) != storage]):
            raise InputError(
                f"{listing(assigned, 4)} was given other data, which does not reach its shards under {self._dims}.\n"
                "Change it in place, with copy_ or lerp_, or use teachers."
            )

    def _check_writes(self, is_thorough: bool) -> dict[str, Tensor]:
        """Returns this rank's parameters that a forward has changed for the first time."""
        changed, self._writes.changed = self._writes.changed, set()
        whole = {name: slots[key] for name, slots, key in self._whole} if changed or is_thorough else {}
        lost = changed - whole.keys()
        if is_thorough:
            changed, lost = (
                set().union(*sets) for sets in zip(*self._world.cpu_group.gather((changed, lost)), strict=True)
            )
        if lost:
            raise InputError(
                f"The forward changes the parameter {listing(sorted(lost), 4)}, but under {self._dims} it has only a "
                f"copy, so the change would be lost.\n{_REMEDY}"
            )
        if is_thorough:
            digests = self._world.cpu_group.gather(
                {name: digest(whole[name]) for name in (self._replicas | changed) & whole.keys()}
            )
            seen = {name: value for values in digests for name, value in values.items()}
            if differing := sorted({name for values in digests for name in values if values[name] != seen[name]}):
                raise InputError(
                    f"The forward changes the parameter {listing(differing, 4)}, and otherwise on each rank, so the "
                    f"ranks no longer train one model.\n{_REMEDY}"
                )
        return {name: whole[name] for name in sorted(changed - self._replicas) if name in whole}
