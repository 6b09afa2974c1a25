"""A Transformers model as a chain of layers for `pp`.

The first layer runs the decoder's own forward with proxies for its blocks, which note what each block would be given.
Those calls then travel along the chain. So does whatever a block leaves in them for a later one, such as shared keys,
and the sums for a router loss.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from samerun.errors import InputError
from samerun.hf.abilities import Abilities, Chain, decoder_of
from samerun.hf.cutting import WholeRowNoise
from samerun.hf.documents import Documents, running_on
from samerun.hf.loss import Batch, documents_of, features_loss, head_of, inputs_of, routed_tokens, with_router_loss
from samerun.hf.router_loss import Routers, collecting
from samerun.internals.core import child_slots, shallow_copy
from samerun.model.pipeline_layers import Layer, OncePerBatch
from samerun.task import Loss


class _Output(NamedTuple):
    """In a call, it stands for this value of those that the block before has returned."""

    place: int


class _Call(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


_Flow = tuple[tuple[Any, ...], list[_Call], Any]
"""What the latest block has returned, the calls that are left, and the routers' sums so far."""


def layers(model: Any, context: int, is_packed: bool) -> list[nn.Module]:
    """The model's own modules, as a chain that computes `causal_loss`."""
    abilities: Abilities = model.samerun_abilities
    chain, head, decoder = abilities.chain, head_of(model), decoder_of(model)
    if not abilities.takes_whole_rows(context, is_packed):
        raise InputError("layout has pp, but this model runs on one document at a time. Use fsdp.", "layout")
    factor, routers = abilities.router_loss_factor, abilities.routers
    if not chain or not head or (factor is not None and not routers):
        raise InputError(f"layout has pp, but {_obstacle(model)}. Use fsdp.", "layout")

    documents = OncePerBatch(lambda _, batch: documents_of(batch))
    if routers:
        routers.watch(model)

    def start(_hidden: None, batch: Batch, *_parts: nn.Module) -> _Flow:
        with running_on(own := documents(batch["tokens"], batch)), WholeRowNoise():
            return (), _calls_of(decoder, chain, inputs_of(abilities, batch, own)), 0

    def finish(flow: _Flow, batch: Batch, *parts: Any) -> Loss:
        hidden = flow[0][0]
        with running_on(own := documents(batch["tokens"], batch)):
            for part in parts[:-1]:
                hidden = part(hidden)
        loss = own.part.loss(partial(features_loss, head, parts[-1], hidden), batch["targets"])
        if factor is None or not routers:
            return loss
        return with_router_loss(loss, factor, routers.loss(own.part.sum(flow[2])) * loss.count)

    before = (child for name, child in decoder.named_children() if name not in (chain.blocks, *chain.after))
    return [
        Layer(start, *before),
        *(Layer(partial(_run_block, documents, routers), block) for block in getattr(decoder, chain.blocks)),
        Layer(finish, *(getattr(decoder, name) for name in chain.after), model.get_output_embeddings()),
    ]


def _obstacle(model: Any) -> str:
    config = model.config.get_text_config(decoder=True)
    if not config.base_model_pp_plan:
        return f"Transformers has no such plan for a {config.model_type}"
    if model.samerun_abilities.router_loss_factor is not None and not model.samerun_abilities.routers:
        return "its router loss needs all layers' routers at once"
    if not head_of(model):
        return "this model's logits are more than its own head's product"
    return f"a {config.model_type} computes more than its blocks do in turn"


def _run_block(
    documents: OncePerBatch[Documents], routers: Routers | None, flow: _Flow, batch: Batch, block: nn.Module
) -> _Flow:
    outputs, (call, *later), sums = flow

    def given(value: Any) -> Any:
        return outputs[value.place] if isinstance(value, _Output) else value

    with running_on(own := documents(batch["tokens"], batch)), collecting() as logits:
        result = block(*map(given, call.args), **{key: given(value) for key, value in call.kwargs.items()})
    if routers:
        sums = sums + routers.sums(logits, routed_tokens(batch, own))
    return tuple(result) if isinstance(result, tuple | list) else (result,), later, sums


def _calls_of(decoder: Any, chain: Chain, inputs: dict[str, Any]) -> list[_Call]:
    recorder, copy = _Recorder(chain), shallow_copy(decoder)
    child_slots(copy)[chain.blocks] = nn.ModuleList(_Proxy(block, recorder) for block in getattr(decoder, chain.blocks))
    with suppress(_AllRecorded):
        type(copy).forward(copy, **inputs)
    return recorder.calls


class _AllRecorded(Exception):
    pass


class _Recorder:
    def __init__(self, chain: Chain) -> None:
        self.calls: list[_Call] = []
        self._outputs: Iterator[tuple[bool, ...] | None] = iter(chain.outputs)
        self._count = len(chain.outputs)
        self._latest: list[Tensor | None] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls.append(_Call([*map(self._noted, args)], {key: self._noted(value) for key, value in kwargs.items()}))
        if len(self.calls) == self._count:
            raise _AllRecorded
        hidden, tensors = args[0] if args else kwargs["hidden_states"], next(self._outputs)
        self._latest = [
            hidden.new_zeros(()).expand_as(hidden) if is_tensor else None for is_tensor in tensors or [True]
        ]
        return tuple(self._latest) if tensors else self._latest[0]

    def _noted(self, value: Any) -> Any:
        for place, output in enumerate(self._latest if isinstance(value, Tensor) else ()):
            if (
                output is not None
                and value.untyped_storage() is output.untyped_storage()
                and value.shape == output.shape
            ):
                return _Output(place)
        return value


class _Proxy(nn.Module):
    """Has its block's attributes, by which a decoder may choose the block's mask."""

    def __init__(self, block: nn.Module, recorder: _Recorder) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(block).items() if key[0] != "_"}, forward=recorder)
