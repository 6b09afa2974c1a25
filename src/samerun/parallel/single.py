"""`single`, and what all layouts share on which every rank holds the whole model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from samerun.config.layout import ParallelDims
from samerun.data.batches import MicroBatch
from samerun.data.order import DataRank
from samerun.device.caveats import Caveat
from samerun.engine.step.passes import Passes
from samerun.model.build import Model, ModelOrBuilder
from samerun.model.weights import Ownership
from samerun.optim.trainable import Trainable
from samerun.parallel.protocol import Context, Layout
from samerun.tensors.shards import Shard


class Replicated:
    """Moves the whole model to the device, and makes every rank a data rank."""

    def __init__(self, context: Context, layout: Callable[[Model, Context], Layout]) -> None:
        self._context, self._layout = context, layout
        self.data_rank = DataRank(context.world.rank, context.world.size)
        self.data_group = context.world.group if context.dims != ParallelDims() else None

    def building(self, given: ModelOrBuilder) -> AbstractContextManager[ModelOrBuilder]:
        return nullcontext(given)

    def cut(self, model: Model) -> Sequence[nn.Module]:
        return [model.module]

    def split(self, model: Model) -> None:
        pass

    def shard(self, model: Model) -> None:
        model.module.to(self._context.world.device)

    def start(self, model: Model) -> Layout:
        return self._layout(model, self._context)


class Single:
    counts_losses = True

    def __init__(self, model: Model, context: Context) -> None:
        world, catalog = context.world, model.catalog
        copy = world.rank, world.size
        shards = {name: Shard.whole(model.module.get_parameter(name), *copy) for name in catalog.parameters}
        self.ownership = Ownership(shards, dict.fromkeys(catalog.buffers, copy), is_whole=True)
        held = {name: shards[name] for name in catalog.trainable}
        parameters = {name: model.module.get_parameter(name) for name in held}
        self.trainable = Trainable(
            catalog.trainable,
            held,
            held,
            "nothing",
            None,
            parameters,
            world.device,
            str(context.dims),
            is_exact=context.exact,
        )
        self.caveats: list[Caveat] = []

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        self.ownership.clear_gradients()
        for micro in micro_batches:
            passes.forward_and_backward(micro)

    def recover(self) -> bool:
        return True

    def end_step(self) -> None:
        pass

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        for micro in micro_batches:
            passes.forward(micro)

    def gathered(self) -> AbstractContextManager[object]:
        return nullcontext()

    def editing(self) -> AbstractContextManager[object]:
        return nullcontext()
