"""The next-token loss of a Transformers model, on `tokens`, `targets` and, if packed, `positions`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samerun.data.packing import Packer
from samerun.hf.abilities import Abilities, Head
from samerun.hf.documents import Documents, running_on
from samerun.internals.core import holds_values
from samerun.model.casts import without_cached_casts
from samerun.model.random.operators import note_uneven_calls
from samerun.task import Mean
from samerun.text.loss import head_loss, logits_loss, soft_capped
from samerun.text.row_parts import RowPart, rows_of

Batch = Mapping[str, Tensor]


class _Pass(NamedTuple):
    """One call of the model."""

    outputs: Tensor
    """The head's input, or the logits where the model alone can make them. Under cp, for this rank's tokens."""
    targets: Tensor
    """Of whole rows."""
    router_loss: Any


def causal_loss(model: Any, batch: Batch) -> Mean | dict[str, Mean]:
    passes, factor = _passes(model, batch), model.samerun_abilities.router_loss_factor
    outputs, targets = passes[0][:2]
    if len(passes) > 1:
        outputs, targets = torch.cat([p.outputs for p in passes], 1), torch.cat([p.targets for p in passes], 1)
    head = head_of(model)
    compute = partial(features_loss, head, model.get_output_embeddings()) if head else logits_loss
    loss = rows_of(batch["tokens"]).loss(partial(compute, outputs), targets)
    if factor is None:
        return loss
    return with_router_loss(loss, factor, sum(p.router_loss * (p.targets != Packer.IGNORED).sum() for p in passes))


def with_router_loss(loss: Mean, factor: float, total: Any) -> dict[str, Mean]:
    return {"loss": Mean(loss.total + factor * total, loss.count), "router_loss": Mean(total, loss.count)}


def features_loss(head: Head, layer: nn.Linear, features: Tensor, targets: Tensor) -> Mean:
    return head_loss(layer, head.scaled(features), targets, head.cap)


def row_losses(model: Any, batch: Batch) -> Tensor:
    """Each row's total, for rows that are not packed. One row's logits are held at a time."""
    head, layer = head_of(model), model.get_output_embeddings()

    def total(outputs: Tensor, targets: Tensor) -> Any:
        return logits_loss(soft_capped(layer(head.scaled(outputs)), head.cap) if head else outputs, targets).total

    part = rows_of(batch["tokens"])
    own = [(each.outputs, part.cut(each.targets, Packer.IGNORED)) for each in _passes(model, batch)]
    rows = (row for outputs, targets in own for row in zip(outputs, targets, strict=True))
    return part.sum(
        torch.stack([checkpoint(total, *row, use_reentrant=False, preserve_rng_state=False) for row in rows])
    )


def head_of(model: Any) -> Head | None:
    """An adapter on the head makes it more than its weight."""
    return model.samerun_abilities.head if isinstance(model.get_output_embeddings(), nn.Linear) else None


def inputs_of(abilities: Abilities, batch: Batch, documents: Documents) -> dict[str, Any]:
    """For one call on all of the rows' documents."""
    part, packing = documents.part, abilities.packing
    tokens = part.cut(batch["tokens"])
    # With any mask, Transformers does not look for packed documents itself, which would need a GPU sync.
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
    if abilities.router_loss_factor is not None:
        inputs["output_router_logits"] = True
        # The model's router loss leaves out what the mask does. Under cp that loss is not used, and all ranks need the
        # same mask, as a decoder drops one that hides nothing.
        if not isinstance(part, RowPart):
            inputs["attention_mask"] = routed_tokens(batch, documents)
    if (documents.is_packed or isinstance(part, RowPart)) and packing and packing.takes_positions:
        inputs["position_ids"] = part.cut(documents.positions)
    return inputs


def routed_tokens(batch: Batch, documents: Documents) -> Tensor:
    """1 for each token that counts in the router loss."""
    return documents.part.cut(_before_padding(batch["targets"] != Packer.IGNORED).long())


def documents_of(batch: Batch) -> Documents:
    return Documents(batch["tokens"], batch.get("positions"), rows_of(batch["tokens"]))


def _passes(model: Any, batch: Batch) -> list[_Pass]:
    abilities, targets, documents = model.samerun_abilities, batch["targets"], documents_of(batch)
    if abilities.takes_whole_rows(documents.length, documents.is_packed):
        return [_call(model, batch, documents)]
    note_uneven_calls()
    passes = []
    is_target = (targets != Packer.IGNORED).cpu() if holds_values(targets) else None
    for row, span in documents.places:
        counted = None if is_target is None else is_target[row, span]
        if counted is None or counted.any() or not span.start:  # even a row of padding has a loss, of zero
            stop = span.stop if counted is None else span.start + int(_before_padding(counted).sum())
            document = {name: batch[name][row : row + 1, span.start : stop] for name in ("tokens", "targets")}
            passes.append(without_cached_casts(_call)(model, document, Documents(document["tokens"], None)))
    return passes


def _call(model: Any, batch: Batch, documents: Documents) -> _Pass:
    features: list[Tensor] = []

    def keep(inputs: Tensor) -> Tensor:
        features.append(inputs)
        return inputs.new_empty(len(inputs), 0, layer.out_features)

    layer, abilities = model.get_output_embeddings(), model.samerun_abilities
    with running_on(documents), computing(layer, keep if head_of(model) else None):
        outputs = model(**inputs_of(abilities, batch, documents), return_dict=True)
    router_loss, routers = getattr(outputs, "aux_loss", None), abilities.routers
    if routers and isinstance(documents.part, RowPart):
        sums = routers.sums(outputs.router_logits, routed_tokens(batch, documents))
        router_loss = routers.loss(documents.part.sum(sums))
    return _Pass(features[0] if features else outputs.logits, batch["targets"], router_loss)


@contextmanager
def computing(layer: nn.Module, forward: Callable[[Tensor], Tensor] | None) -> Iterator[None]:
    """The layer computes `forward`, if that is given, in place of its own."""
    if forward is None:
        yield
        return
    own, vars(layer)["forward"] = vars(layer).get("forward"), forward
    try:
        yield
    finally:
        del vars(layer)["forward"]
        vars(layer).update({"forward": own} if own else {})


def _before_padding(is_target: Tensor) -> Tensor:
    """What follows a row's last target is padding, but for the row's first token."""
    counted = is_target.flip(-1).cumsum(-1).flip(-1) > 0
    counted[..., 0] = True
    return counted
