"""`teachers`: frozen submodules that are an EMA of their students, as in MoCo, BYOL and DINO."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from samerun.config import recipe
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing, suggest
from samerun.model.catalog import Catalog, place_of
from samerun.model.ema import Averaging
from samerun.model.weights import Weights
from samerun.optim.schedules import half_cosine
from samerun.tensors.meta import placeholder
from samerun.tensors.shards import Shard


def start_teachers(
    model: nn.Module, settings: Sequence[recipe.Teacher], placeholders: Collection[Tensor]
) -> set[Tensor]:
    """Before sharding: freeze each teacher, and make it a copy of its student. Returns the teachers' tensors."""
    of_teachers: set[Tensor] = set()
    for entry in settings:
        student, teacher = (_tensors_of(model, name) for name in (entry.student, entry.teacher))
        shapes = [{name: tuple(tensor.shape) for name, tensor in tensors.items()} for tensors in (student, teacher)]
        if unlike := [name for name in student | teacher if shapes[0].get(name) != shapes[1].get(name)]:
            found = listing(f"{n} ({shapes[0].get(n, 'absent')}, {shapes[1].get(n, 'absent')})" for n in unlike)
            raise _refusal(entry, f"their tensors differ: {found}. Build the teacher with copy.deepcopy.")
        if not (own := {name: tensor for name, tensor in teacher.items() if tensor is not student[name]}):
            raise _refusal(entry, "the teacher has no tensor of its own. Build it with copy.deepcopy.")
        if not of_teachers.isdisjoint(own.values()):
            raise _refusal(entry, "that teacher already follows another student. Remove one entry.")
        of_teachers.update(own.values())
        for name, tensor in own.items():
            theirs = student[name]
            tensor.requires_grad_(False).data = (
                placeholder(theirs.shape, theirs.dtype) if theirs in placeholders else theirs.detach().clone()
            )
    if not any(tensor.requires_grad for tensor in model.parameters()):
        raise InputError("teachers leaves the model no parameter to train. Are the two names swapped?", "teachers")
    return of_teachers


def _tensors_of(model: nn.Module, name: str) -> dict[str, Tensor]:
    if name not in (modules := dict(model.named_modules(remove_duplicate=False))):
        hint = suggest(name, modules) or f" The model has {listing(dict(model.named_children()))}."
        raise InputError(f"teachers names {name!r}, which is no submodule.{hint}", "teachers")
    return {key: value for key, value in modules[name].state_dict(keep_vars=True).items() if torch.is_tensor(value)}


def _refusal(entry: recipe.Teacher, reason: str) -> InputError:
    return InputError(f"teachers has {entry.teacher} follow {entry.student}, but {reason}", "teachers")


class Teacher:
    """Each rank updates the shards that it holds, so an update needs no communication."""

    def __init__(self, settings: recipe.Teacher, weights: Weights, layout: str, ranks: CpuGroup) -> None:
        self._settings, self._weights = settings, weights
        self.students = _pairs(settings, weights.catalog)
        """For each of the teacher's tensors, the name of the one that it follows."""
        shards = weights.shards()
        lacking = [name for name in self.students if self._student_part(name, shards) is None]
        if unlike := next(filter(None, ranks.gather(lacking)), None):
            raise _refusal(
                settings,
                f"{layout} does not split {listing(unlike, 3)} as it does the student's.\n"
                "Under tp, plan both alike. Under pp, each layer must hold a part of the student with its teacher.",
            )
        self._held = [name for name in self.students if name in shards]

    @cached_property
    def _averaging(self) -> Averaging:
        """Made on first use, since it reads values, and `samerun plan` builds a model without any."""
        shards = self._weights.shards()
        return Averaging({name: shards[name].local for name in self._held})

    @torch.no_grad()
    def follow(self, step: int, total_steps: int, skipped: Tensor) -> None:
        decay, end = self._settings.decay, self._settings.decay_end
        if end is not None:
            decay = end + (decay - end) * half_cosine((step - 1) / max(1, total_steps - 1))
        weights, shards, names = self._weights, self._weights.shards(), self._held
        if reshaped := [name for name in self.students.values() if name in weights.reshaped]:
            raise _refusal(self._settings, f"{listing(reshaped)} has changed its shape, so it has no average.")
        students = {name: self._student_part(name, shards) for name in names}
        self._averaging.update({name: shards[name].local for name in names}, students, decay, skipped)
        for norm in weights.catalog.spectral_norms:
            if norm.left in self.students:
                weight = weights.gather(norm.weight, shards.get(norm.weight))
                for name, vector in norm.vectors(weight, students[norm.left]).items() if norm.left in shards else ():
                    shards[name].local.copy_(torch.where(skipped.cpu(), shards[name].local.cpu(), vector))

    @torch.no_grad()
    def copy_student(self, loaded: Collection[str]) -> None:
        """Copy the student into the teacher's tensors that `init.path` has not `loaded`."""
        shards = self._weights.shards()
        for name in self._held:
            if name not in loaded:
                shards[name].local.copy_(self._student_part(name, shards))

    def _student_part(self, name: str, shards: dict[str, Shard]) -> Any:
        """The student's values at the places that this rank holds of the teacher. None if it lacks them."""
        ours, theirs = shards.get(name), shards.get(self.students[name])
        if ours is None:
            return torch.empty(0)
        if theirs and (theirs.offset, theirs.local.shape) == (ours.offset, ours.local.shape):
            return theirs.local
        # DeepSpeed's first two stages split only what trains, and keep a whole working copy of that.
        working = getattr(*place_of(self._weights.module, self.students[name]))
        is_usable = ours.is_whole and type(working) is nn.Parameter and working.shape == ours.shape
        return working if is_usable else None


def _pairs(settings: recipe.Teacher, catalog: Catalog) -> dict[str, str]:
    first_names = {name: name for name in catalog.entries} | catalog.aliases
    pairs = {
        first: first_names[settings.student + name.removeprefix(settings.teacher)]
        for name, first in first_names.items()
        if name.startswith(f"{settings.teacher}.")
    }
    return {teacher: student for teacher, student in pairs.items() if teacher != student}
