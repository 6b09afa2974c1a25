"""Losses that couple samples, with the activations of one micro-batch at a time (Gao et al., 2021, GradCache).

All micro-batches are embedded without gradients. Each data rank then differentiates the whole batch's loss by the
embeddings, and runs each of its micro-batches again, with the same seed, to carry its rows' gradients back.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun.data.batches import BatchSizes, MicroBatch, map_tensors
from samerun.data.order import DataRank
from samerun.distributed.world import World
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.losses import Terms, as_terms, values_of
from samerun.engine.step.objective import ForwardOnly, Objective, Setting
from samerun.errors import InputError
from samerun.model.buffers import Buffers
from samerun.model.random.streams import Samples
from samerun.task import Loss, Mean

Embed = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Exchange:
    """How the data ranks put a batch together."""

    batch_sizes: BatchSizes
    data_rank: DataRank
    data_group: dist.ProcessGroup | None
    world: World
    catch_up: Callable[[], None]
    """The layout's. The ranks may gather in the middle of a forward."""

    def sizes_of(self, mine: Iterable[MicroBatch]) -> list[int]:
        """Those of all ranks' micro-batches, in order."""
        parts = self.world.cpu_group.gather({(micro.index, micro.size) for micro in mine if not micro.is_padding})
        return [size for _, size in sorted(set().union(*parts))]

    def gather(self, mine: Mapping[int, list[Tensor]], like: list[Tensor]) -> list[Tensor]:
        """For each tensor of the nest, the rows of all ranks' micro-batches, in order."""
        forms = {index: [(tuple(t.shape), t.dtype) for t in tensors] for index, tensors in mine.items()}
        self.catch_up()
        self.world.error_sync.check()
        forms = dict(sorted(item for part in self.world.cpu_group.gather(forms) for item in part.items()))
        kinds = list(dict.fromkeys(repr([(shape[1:], dtype) for shape, dtype in form]) for form in forms.values()))
        if len(kinds) > 1:
            raise InputError(
                f"Task.embed gave rows of {kinds[0]} for one micro-batch, and of {kinds[1]} for another, which "
                "cannot be joined. Pad them to one shape."
            )
        joined = []
        for place, first in enumerate(like if forms else ()):
            parts = [mine[i][place] if i in mine else first.new_zeros(form[place][0]) for i, form in forms.items()]
            joined.append(whole := torch.cat(parts).contiguous())
            if self.data_group is not None and self.data_rank.ranks > 1:
                # Each byte is zero on all ranks but one, so this sum is exact for any dtype.
                dist.all_reduce(whole.view(-1).view(torch.uint8), group=self.data_group)
        return joined


class WholeBatch(Objective):
    def __init__(
        self,
        setting: Setting,
        embed: Embed,
        batch_loss: Callable[[Any, Any], Loss],
        exchange: Exchange,
        buffers: tuple[Buffers, BufferUpdates],
        always_replays: bool,
    ) -> None:
        """`always_replays` is for `exact`, as a forward with gradients may use other kernels than one without."""
        super().__init__(setting, None)
        self._setting, self._batch_loss, self._exchange = setting, batch_loss, exchange
        self._buffers, self._updates = buffers
        self._embedding, self._always_replays = _Embedding(setting, embed, self._updates), always_replays
        self._joined: list[Tensor] | None = None
        self._gradients: list[Tensor | None] | None = None
        self._loss_factor: Tensor | None = None

    def prepare(self, run: ForwardOnly, micro_batches: Sequence[MicroBatch], loss_factor: Tensor | None) -> None:
        self._joined, self._gradients, self._loss_factor = None, None, loss_factor
        if len(micro_batches) > 1 or self._always_replays:
            with self._buffers.preserved():
                self._joined = self._embed_all(run, (micro.copy() for micro in micro_batches))

    def terms(self, model: nn.Module, micro: MicroBatch) -> Terms:
        batch = self.place(micro)
        self.notify("before_forward", micro, batch=batch)
        nest, mine = self._embedding.embed(model, micro, batch)
        self.notify("after_forward", micro, batch=batch, output=nest)
        self.notify("before_loss", micro, batch=batch, output=nest)
        terms: Terms = {"loss": Mean(0.0, 0.0)}
        if self._gradients is None:
            if self._joined is None:
                rows = {} if micro.is_padding else {micro.index: [t.detach() for t in mine]}
                self._joined = self._exchange.gather(rows, mine)
            whole = self._differentiate(model, micro, nest, mine, self._joined)
            terms = whole if self._exchange.data_rank.rank == 0 else terms  # so it counts once
        assert self._gradients is not None
        first = self._exchange.batch_sizes.start_of(micro)
        pairs = [
            (t, g[first : first + micro.size]) for t, g in zip(mine, self._gradients, strict=True) if g is not None
        ]
        if pairs:
            carried = _Carry.apply(self._loss_factor, [g for _, g in pairs], *(t for t, _ in pairs))
            terms["loss"] = Mean(terms["loss"].total + carried, terms["loss"].count)
        self.notify("after_loss", micro, batch=batch, output=nest, terms=terms)
        return terms

    @property
    def rounds_per_loss(self) -> int:
        sizes = self._exchange.batch_sizes
        each = 1 if sizes.has_batch_sampler else sizes.evaluation_size
        return -(-sizes.size // (each * self._exchange.data_rank.ranks))

    def evaluate(self, run: ForwardOnly, micro_batches: Iterable[MicroBatch]) -> None:
        """The ranks are in lockstep. They embed about a batch, and the first scores those that are complete."""
        exchange, micro_batches = self._exchange, iter(micro_batches)
        size, rounds = exchange.batch_sizes.size, self.rounds_per_loss
        waiting: list[Tensor] = []
        # The rows of each waiting sample, or of each waiting micro-batch where `batch.size` counts those.
        units: list[int] = []
        number, has_ended = 0, False
        while not has_ended:
            taken = list(islice(micro_batches, rounds))
            has_ended = len(taken) < rounds
            if taken and (joined := self._embed_all(run, taken)):
                waiting = [torch.cat(pair) for pair in zip(waiting, joined, strict=True)] if waiting else joined
                units += exchange.sizes_of(taken) if exchange.batch_sizes.has_batch_sampler else [1] * len(joined[0])
            while len(units) >= (1 if has_ended else size):
                count, units = sum(units[:size]), units[size:]
                rows, waiting = [tensor[:count] for tensor in waiting], [tensor[count:] for tensor in waiting]
                nest = _refilled(self._embedding.nest, rows)
                whole = MicroBatch(None, number, len(rows[0]), nest, is_padding=exchange.data_rank.rank > 0)
                run(_Scoring(self._setting, self._batch_loss), [whole])
                number += 1

    def stand_alone(self, model: nn.Module, micro: MicroBatch) -> Tensor:
        return torch.stack([t.sum().double() for t in self._embedding.embed(model, micro, self.place(micro))[1]]).sum()

    def norms(self) -> list[float]:
        """After a step's passes: for each sample, that of the gradient by its embeddings."""
        rows = [g.reshape(len(g), -1).double() for g in self._gradients or () if g is not None]
        norms = torch.cat(rows, 1).norm(dim=1) / (1.0 if self._loss_factor is None else self._loss_factor)
        return norms.tolist()

    def for_dry_run(self) -> Objective:
        return _Alone(self._setting, self.stand_alone)

    def _embed_all(self, run: ForwardOnly, micro_batches: Iterable[MicroBatch]) -> list[Tensor]:
        embedding = self._embedding
        embedding.rows = {}
        run(embedding, micro_batches)
        rows, embedding.rows = embedding.rows, {}
        return self._exchange.gather(rows, _tensors_of(embedding.nest))

    def _differentiate(
        self, model: nn.Module, micro: MicroBatch, nest: Any, mine: list[Tensor], joined: list[Tensor]
    ) -> Terms:
        leaves = [whole.requires_grad_(part.requires_grad) for whole, part in zip(joined, mine, strict=True)]
        self.seeder.begin(("step", micro.step or 0, "whole batch"), is_whole_batch=True)
        with self._updates.whole_batch(), self.autocast():
            result = self.call_loss(self._batch_loss, model, _refilled(nest, [leaf.clone() for leaf in leaves]))
            terms = as_terms(values_of(result), replace(micro, size=self._exchange.batch_sizes.samples), {})
        total, wanted = terms["loss"].total, [leaf for leaf in leaves if leaf.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if wanted and isinstance(total, Tensor) and total.requires_grad:
            # The graph is kept for the gradients of the parameters that `batch_loss` uses.
            scaled = total if self._loss_factor is None else total * self._loss_factor
            found = torch.autograd.grad(scaled, wanted, retain_graph=True, allow_unused=True)
        by_leaf = dict(zip(wanted, found, strict=True))
        self._gradients, self._joined = [by_leaf.get(leaf) for leaf in leaves], None
        return terms


class _Embedding(Objective):
    """Keeps what `embed` gives."""

    is_scored = False

    def __init__(self, setting: Setting, embed: Embed, updates: BufferUpdates) -> None:
        super().__init__(setting, None)
        self._embed, self._updates = embed, updates
        self.rows: dict[int, list[Tensor]] = {}
        self.nest: Any = None

    def terms(self, model: nn.Module, micro: MicroBatch) -> Terms:
        with self._updates.during(micro, counts=False):
            self.nest, tensors = self.embed(model, micro, self.place(micro))
        if not micro.is_padding:
            self.rows[micro.index] = tensors
        return {"loss": Mean(0.0, 0.0)}

    def embed(self, model: nn.Module, micro: MicroBatch, batch: Any) -> tuple[Any, list[Tensor]]:
        with self.per_sample_rng(micro), self.autocast():
            self.seeder.begin(self.key_of(micro))
            nest = self._embed(model, batch)
        self.seeder.check_rng_use()
        tensors = _tensors_of(nest)
        if not tensors or any(tensor.shape[:1] != (micro.size,) for tensor in tensors):
            raise InputError(
                f"Task.embed must give tensors with a row for each of the micro-batch's {micro.size} samples, but "
                f"gave the shapes {[tuple(tensor.shape) for tensor in tensors]}.\nPut a sample's views in a second "
                "dimension or in separate tensors, and use parameters such as a temperature in batch_loss."
            )
        return nest, tensors


class _Alone(Objective):
    def __init__(self, setting: Setting, total: Callable[[nn.Module, MicroBatch], Tensor]) -> None:
        super().__init__(setting, None)
        self._total = total

    def terms(self, model: nn.Module, micro: MicroBatch) -> Terms:
        return {"loss": Mean(self._total(model, micro), 1.0)}


class _Scoring(Objective):
    """Its micro-batch is a whole batch of embeddings."""

    def place(self, micro: MicroBatch) -> Any:
        return micro.data

    def key_of(self, micro: MicroBatch) -> tuple[int | str, ...]:
        return "evaluate", micro.index, "whole batch"

    def per_sample_rng(self, micro: MicroBatch) -> AbstractContextManager[object]:
        return self.seeder.per_sample(Samples(0, micro.size))


class _Carry(torch.autograd.Function):
    """A zero whose backward pass gives tensors the gradients that they are known to have, already scaled."""

    @staticmethod
    def forward(context: Any, loss_factor: Tensor | None, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        context.loss_factor, context.gradients = loss_factor, gradients
        return tensors[0].new_zeros((), dtype=torch.float64)

    @staticmethod
    def backward(context: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        weight = weight if context.loss_factor is None else weight / context.loss_factor.to(weight.device)
        return None, None, *(gradient * weight for gradient in context.gradients)


def _tensors_of(nest: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(take, nest, _refuse_other)
    return tensors


def _refuse_other(value: Any) -> None:
    if value is not None:
        raise InputError(
            f"Task.embed gave a {type(value).__name__}, which cannot be joined with those of other micro-batches. "
            "Give only tensors, in any nest of tuples, lists and dicts."
        )


def _refilled(nest: Any, tensors: Iterable[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), nest)
