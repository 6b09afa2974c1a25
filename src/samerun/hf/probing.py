"""Finds what a causal language model allows, by trying each fast way on a miniature of it against its own forward."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.errors import InputError
from samerun.hf import attention, pipeline
from samerun.hf.abilities import Abilities, Chain, Head, blocks_of, decoder_of
from samerun.hf.cutting import obstacle_to_cutting
from samerun.hf.leaks import DOCUMENTS, Reference, is_close, packed_batch
from samerun.hf.loss import computing
from samerun.hf.miniature import CONSTANT, miniature
from samerun.hf.router_loss import find_routers
from samerun.hf.tensor_plan_check import unsplittable
from samerun.internals.core import tree_leaves
from samerun.tensors.meta import planning
from samerun.text.loss import logits_loss

_FOUND: dict[tuple[type, str], Abilities] = {}


def probe(model: Any, name: str, keeps_attention: bool = False) -> Abilities:
    """It goes by the model's class and config alone, so that may be on the meta device, and all ranks agree."""
    kind, config = type(model), model.config
    key = kind, json.dumps([config.to_dict(), config._attn_implementation, keeps_attention], default=str)
    if key not in _FOUND:
        with _isolated():
            found = _probe(kind, config, name, keeps_attention)
        _FOUND[key] = replace(found, longest_shared_row=_longest_shared_row(config.get_text_config(decoder=True)))
    return _FOUND[key]


def probe_cutting(model: Any) -> str:
    """What keeps cp from cutting the packed rows of a model that has been probed. It is left until a run needs it."""
    abilities: Abilities = model.samerun_abilities
    usual = "eager" if model.config.get_text_config(decoder=True)._attn_implementation.endswith("eager") else None
    with _isolated(), planning(False):  # a plan's parameters hold no values, but the miniature's must
        abilities.install(small := _seeded_miniature(type(model), model.config, abilities.keeps_heads, usual))
        return obstacle_to_cutting(small, packed_batch())


def _probe(kind: type, config: Any, name: str, keeps_attention: bool) -> Abilities:
    for keeps_heads in False, True:
        build = partial(_seeded_miniature, kind, config, keeps_heads)
        try:
            model = None
            reference = Reference(model := build("eager"))
            break
        except Exception as error:  # any model's code may raise anything on sizes that it was not made for
            failure, is_of_sizes = (
                f"{type(error).__name__}: {str(error).strip()[:100]}",
                isinstance(error, RuntimeError),
            )
    else:
        if model is not None and not is_of_sizes:
            raise _refusal(name, f"cannot be called on text alone ({failure}). Write a task of your own.")
        cause = f"a miniature of it could not be checked ({failure})"
        if getattr(config.get_text_config(decoder=True), "output_router_logits", False):
            raise _refusal(name, f"has a router loss, but {cause}. Set model_config.output_router_logits to false.")
        return Abilities(cause=cause)

    if reference.looks_ahead():
        raise _refusal(
            name, "is no causal language model: its logits depend on later tokens. Write a task of your own."
        )
    numbers = _constants(model.config)
    head, factor = _head(model, numbers), _router_loss_factor(model, numbers, name)
    routers = None if factor is None else find_routers(model, DOCUMENTS[0][None])
    found = Abilities(
        head=head,
        router_loss_factor=factor,
        routers=routers,
        keeps_heads=keeps_heads,
        wide_blocks=reference.wide_blocks(),
    )
    may_attend = attention.can_install(config) and not keeps_attention
    # A tower may have no sdpa, so that is left to be the default.
    usual = "eager" if config.get_text_config(decoder=True)._attn_implementation == "eager" else None
    found, packing_model = reference.find_packing(found, partial(build, usual), may_attend)
    chain = _chain(packing_model, reference)
    return replace(found, cast_only=_cast_only(model, found), chain=chain, unsplittable=unsplittable(model))


def _seeded_miniature(kind: type, config: Any, keeps_heads: bool, attention: str | None) -> Any:
    torch.default_generator.manual_seed(0)
    return miniature(kind, config, keeps_heads, attention)


def _refusal(name: str, problem: str) -> InputError:
    return InputError(f"{name} {problem}", "task_args.model")


@contextmanager
def _isolated() -> Iterator[None]:
    """The run's random numbers stay as they were, and what Transformers says of the miniature is not shown."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def _longest_shared_row(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    limits = (own["original_max_position_embeddings"] for own in ropes if own.get("rope_type") == "longrope")
    return min(limits, default=math.inf)


def _constants(config: Any) -> list[float]:
    """The factors and caps in a config, which the miniature shares with the model."""

    def numbers(settings: dict[str, Any]) -> Iterator[float]:
        for key, value in settings.items():
            if isinstance(value, dict):
                yield from numbers(value)
            elif type(value) in (int, float) and value > 0 and re.search(CONSTANT, str(key)):
                yield float(value)

    return list(dict.fromkeys(numbers(config.to_dict())))


def _head(model: Any, numbers: list[float]) -> Head | None:
    """Lets the head give chosen values, and looks for the scale and the cap that the model then applies."""
    layer, tokens, given = model.get_output_embeddings(), DOCUMENTS[0][None], []
    if type(layer) is not nn.Linear:
        return None

    def chosen(features: Tensor) -> Tensor:
        given.append(100 * torch.randn(*features.shape[:-1], layer.out_features))
        return given[-1].clone()

    try:
        with computing(layer, chosen):
            logits = model(input_ids=tokens, use_cache=False).logits
        with computing(layer, lambda features: features.new_empty(1, 0, layer.out_features)):
            model(input_ids=tokens, use_cache=False)
    except Exception:
        return None
    scales = [1.0, *numbers, *(1 / number for number in numbers)] if layer.bias is None else [1.0]
    heads = (Head(scale, cap) for cap in (None, *numbers) for scale in scales)
    is_one_call = [outputs.shape for outputs in given] == [logits.shape]
    return next((head for head in heads if is_one_call and is_close(head.logits(given[0]), logits, 1e-6)), None)


def _router_loss_factor(model: Any, numbers: list[float], name: str) -> float | None:
    """What the model's own loss adds to the cross-entropy must be nothing, or a multiple of its router loss."""
    tokens = DOCUMENTS[0][None]
    wanted = getattr(model.config.get_text_config(decoder=True), "output_router_logits", False)
    try:
        with torch.enable_grad():
            options = {"output_router_logits": True} if wanted else {}
            outputs = model(input_ids=tokens, labels=tokens, use_cache=False, **options)
    except Exception as error:
        if not wanted:
            return None
        problem = f"fails with its router loss ({error}). Set model_config.output_router_logits to false."
        raise _refusal(name, problem) from None
    loss, router_loss, factor = getattr(outputs, "loss", None), getattr(outputs, "aux_loss", None), None
    if loss is None:
        return None
    if isinstance(router_loss, Tensor) and router_loss.requires_grad:
        (slope,) = torch.autograd.grad(loss, router_loss, materialize_grads=True)
        factor = next((number for number in (0.0, *numbers) if math.isclose(number, slope, rel_tol=1e-6)), None)
        loss = loss - (factor or 0) * router_loss
    # Some decoders expect labels that are shifted already.
    plain = F.cross_entropy(outputs.logits[0, :-1], tokens[0, 1:]), F.cross_entropy(outputs.logits[0], tokens[0])
    if not any(is_close(loss, value, 1e-6) for value in plain):
        raise _refusal(
            name,
            "has a term in its loss that is neither the cross-entropy nor a router loss, such as a z-loss. "
            "Turn that off in model_config, or write a task of your own.",
        )
    return factor


class _OtherUses(TorchFunctionMode):
    """Collects the parameters whose values anything reads but a linear layer's product under autocast."""

    def __init__(self) -> None:
        super().__init__()
        self.products: set[Tensor] = set()
        self.others: set[Tensor] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func is F.linear and torch.is_autocast_enabled("cpu")
        used = (value for value in tree_leaves((args, kwargs)) if isinstance(value, nn.Parameter))
        (self.products if is_product else self.others).update(used)
        return func(*args, **kwargs or {})


def _cast_only(model: Any, found: Abilities) -> tuple[str, ...]:
    try:
        with torch.autocast("cpu", torch.bfloat16), _OtherUses() as uses:
            model(input_ids=DOCUMENTS[0][None], use_cache=False)
    except Exception:
        return ()
    only_cast = uses.products - uses.others
    # On a GPU, a restarted layer may hand its weights to a fused kernel.
    restarted = tuple(f"{name}." for name in found.packing.restarts) if found.packing else ("",)
    return tuple(
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer.weight in only_cast and not name.startswith(restarted)
    )


def _chain(model: Any, reference: Reference) -> Chain | None:
    """Transformers' plan names the blocks. What else the decoder calls is seen, and the chain's loss is compared."""
    if model is None or not (plan := model.config.get_text_config(decoder=True).base_model_pp_plan):
        return None
    decoder, abilities, calls = decoder_of(model), model.samerun_abilities, list[tuple[str, Any]]()
    lists = [name for name in plan if isinstance(getattr(decoder, name, None), nn.ModuleList)]
    if len(lists) != 1 or next(decoder.parameters(recurse=False), None) is not None:
        return None
    blocks = {name: block for name, block in blocks_of(decoder).items() if name.startswith(f"{lists[0]}.")}
    for name, module in (*decoder.named_children(), *blocks.items()):
        module.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output)))
    try:
        model(input_ids=DOCUMENTS[0][None], use_cache=False)
        names, outputs = [name for name, _ in calls], [output for name, output in calls if name in blocks]
        shapes = (tuple(map(torch.is_tensor, output)) if isinstance(output, tuple) else None for output in outputs)
        chain = Chain(lists[0], tuple(shapes), tuple(names[names.index([*blocks][-1]) + 1 :]))
        model.samerun_abilities = replace(abilities, chain=chain, router_loss_factor=None, routers=None)
        flow: Any = None
        batch = packed_batch()
        for layer in pipeline.layers(model, batch["tokens"].shape[1], is_packed=True):
            flow = layer(flow, batch)
    except Exception:
        return None
    expected: Any = logits_loss(reference.logits, batch["targets"]).total
    return chain if is_close(flow.total, expected, 1e-4) else None
