"""The task as a chain of layers, each called as `layer(hidden, batch)`, and this rank's stages of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from samerun.data.batches import split_batch
from samerun.errors import InputError
from samerun.model.build import Model
from samerun.parallel.pipeline.cuts import choose_stages
from samerun.parallel.pipeline.tensors import StageTensors
from samerun.parallel.protocol import Context
from samerun.task import Task


class Stages:
    """Cuts the chain, and leaves only the names and shapes of the other ranks' tensors."""

    def __init__(self, task: Task, model: Model, context: Context, rank: int) -> None:
        layers = layers_of(task, model.module, model.blocks)
        self.all = choose_stages(layers, model.blocks, context.dims.pp, context.parallel.stages_per_rank)
        self.mine = {number: layers[s.first : s.end] for number, s in enumerate(self.all) if s.rank == rank}
        """The layers of this rank's stages, in order."""
        self.calls_criterion = task.layers is None
        """Whether the last layer gives the model's output, not yet the loss."""
        self.widens_output = context.precision.param_dtype is not None
        """Under `parallel.param_dtype`, the criterion still gets float32."""
        self.device = context.world.device
        self.tensors = StageTensors(model.module, layers, self.all, rank)
        self.tensors.keep_own(context.world.device)
        self.roots: dict[int, nn.Module] = {number: nn.ModuleList(own) for number, own in self.mine.items()}
        """One module for each stage, or one for all if they share a weight, which fsdp can give to only one."""
        weights = [tensor for root in self.roots.values() for tensor in root.parameters()]
        if len(set(weights)) < len(weights):
            self.roots = dict.fromkeys(self.mine, nn.ModuleList(layer for own in self.mine.values() for layer in own))
        self._shared = {
            tensor for name, tensor in model.module.named_parameters() if len(self.tensors.stages[name]) > 1
        }

    def share(self, block: nn.Module) -> bool:
        """Whether several stages use a weight of this block."""
        return not self._shared.isdisjoint(block.parameters())


def layers_of(task: Task, model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The last of `Task.layers` gives the loss. The last of the default ones gives the model's output."""
    if task.phases or task.embed:
        raise InputError(
            f"layout has pp, whose stages run one chain of layers to one loss for each micro-batch, but the task has "
            f"{'Task.phases' if task.phases else 'Task.batch_loss'}.\nUse fsdp or tp.",
            "layout",
        )
    if task.layers:
        return _checked(task.layers(model), model)
    if task.loss or not _is_plain_sequence(model):
        reason = "the task has its own loss" if task.loss else f"{type(model).__name__} is no plain nn.Sequential"
        raise InputError(
            f"layout has pp, which needs Task.layers to say where the model can be cut, since {reason}.\n"
            "Give a list of modules that are called as layer(hidden, batch), or use fsdp.",
            "layout",
        )
    return [_Child(child, index == 0) for index, child in enumerate(_children(model, set(blocks)))]


class _Child(nn.Module):
    def __init__(self, child: nn.Module, is_first: bool) -> None:
        super().__init__()
        self.child, self._is_first = child, is_first

    def forward(self, hidden: Any, batch: Any) -> Any:
        if not self._is_first:
            return self.child(hidden)
        inputs, keywords, _ = split_batch(batch)
        return self.child(*inputs, *keywords.values())


def _is_plain_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _children(sequence: Any, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """An inner sequence of blocks is opened, so that cuts can fall between them."""
    for child in sequence:
        if _is_plain_sequence(child) and child not in blocks and not blocks.isdisjoint(child.modules()):
            yield from _children(child, blocks)
        else:
            yield child


def _checked(given: object, model: nn.Module) -> list[nn.Module]:
    layers = list(given) if isinstance(given, Iterable) else []
    if not layers:
        raise InputError(f"Task.layers gave {given!r}. Give a list of modules, the last of which returns the loss.")
    known = set(model.parameters())
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module):
            raise InputError(
                f"Task.layers gave a {type(layer).__name__} as layer {index}. Give an nn.Module that has the "
                "parts of the model that it uses as attributes."
            )
        if foreign := [name for name, tensor in layer.named_parameters() if tensor not in known]:
            raise InputError(
                f"Layer {index} of Task.layers has the parameter {foreign[0]}, which is not the model's, so it "
                "would be neither trained nor saved. Build the layers from the model's own modules."
            )
    return layers
