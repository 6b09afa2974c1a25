"""Which weights of a model can take an adapter that trains, and that merges into the same function.

An adapter acts in its module's call. So it is of no use where the parent takes the weight and multiplies by itself,
or where no gradient comes back. A dry run of the model shows both.
"""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from samerun.internals.core import TorchDispatchMode, grouped_mm, parameter_slots, shallow_copy
from samerun.tensors.meta import placeholder

UNUSED = "the loss on text gives it no gradient"
_READ = "the model uses its weight without calling it, so an adapter would be passed over"
_SHARED = "its weight is tied to another, so an adapter could not be merged"
_REFUSED = "peft refuses it in this type of model"
_OWN_FORWARD = "it computes something other than a linear layer's product"

_ARGUMENT = re.compile(r"self\.(\w+)\.(\w+)\s*[,)]")
_aten = torch.ops.aten
_PRODUCTS = _aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, grouped_mm


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Never the head: merging into one that is tied would change the embedding as well."""
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}


def bare_matrices(model: Any) -> dict[str, nn.Module]:
    """Matrices, and stacks of them, that are in no layer of PyTorch's. Each name comes with its module."""
    layers = {*linear_layers(model).values(), model.get_output_embeddings()}
    return {
        f"{name}.{key}": module
        for name, module in model.named_modules()
        if name and module not in layers and not isinstance(module, nn.Embedding) and not hasattr(module, "kernel_size")
        for key, tensor in module.named_parameters(recurse=False)
        if tensor.ndim in (2, 3) and min(tensor.shape) > 1 and "bias" not in key
    }


def is_experts(module: nn.Module, weight: Tensor) -> bool:
    """Whether it is the stack of an MoE layer's experts. Not all of those have Transformers' experts interface."""
    return weight.ndim == 3 and "Expert" in type(module).__name__


def obstacles(model: Any, weights: Collection[str]) -> dict[str, str]:
    """For each of these parameters that cannot take an adapter, the reason."""
    modules = dict(model.named_modules())
    owners = Counter(tensor for module in modules.values() for tensor in module.parameters(recurse=False))
    inside, outside = _uses(model, weights)
    found = {}
    for name in weights:
        path, _, key = name.rpartition(".")
        parent, _, attribute = path.rpartition(".")
        if owners[getattr(modules[path], key)] > 1:
            found[name] = _SHARED
        elif isinstance(modules[path], nn.Linear) and not _is_plain(modules[path]):
            found[name] = _OWN_FORWARD
        elif name in outside or (attribute, key) in _read_by(type(modules[parent])):  # type: ignore[arg-type]
            found[name] = _READ
        elif _is_refused_by_peft(model, attribute):
            found[name] = _REFUSED
        elif name not in inside:
            found[name] = UNUSED
    return found


def with_parameters(model: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the model with another parameter for each of its own."""
    return copy.deepcopy(model, {id(tensor): replace(tensor) for tensor in model.parameters()})


def _is_plain(layer: nn.Linear) -> bool:
    """Some subclasses only multiply in another way. Others are routers, which give the chosen experts too."""
    if type(layer).forward is nn.Linear.forward:
        return True
    small, values = shallow_copy(layer), torch.arange(64.0, device="cpu").view(8, 8).sin()
    parameter_slots(small).update(weight=values, bias=None)
    try:
        return torch.allclose(small.forward(values.cos()), values.cos() @ values.T, atol=1e-4)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False


def _is_refused_by_peft(model: Any, attribute: str) -> bool:
    """In public, peft tells only by failing to add all adapters."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, attribute)
    except ValueError:
        return True
    return False


@cache
def _read_by(kind: type) -> set[tuple[str, str]]:
    """The children's weights that its methods pass on. A dry run misses those that go to a kernel only on a GPU."""
    methods = [method for name, method in vars(kind).items() if inspect.isfunction(method) and "init" not in name]
    sources = map(inspect.getsource, methods) if kind.__module__.startswith("transformers.") else ()
    return {read for source in sources for read in _ARGUMENT.findall(source)}


def _uses(model: Any, weights: Collection[str]) -> tuple[set[str], set[str]]:
    """Those that the logits depend on through a call of their module, and those that they depend on otherwise."""

    def like(tensor: Tensor) -> Tensor:
        return nn.Parameter(placeholder(tensor.shape, torch.float32))

    twin = with_parameters(model, like).float()
    inner, outer, called = {}, {}, set[str]()
    for name in weights:
        path, _, key = name.rpartition(".")
        module = twin.get_submodule(path)
        outer[name], inner[name] = getattr(module, key), like(getattr(module, key))
        module.register_forward_pre_hook(partial(_show, key, inner[name]))
        module.register_forward_hook(partial(_show, key, outer[name]))
    for path, module in twin.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: called.add(path))
    try:
        # Training may skip layers at random, and may take a weight that evaluation calls the layer for.
        leaves = _leaves(_dry_run(twin.eval())) | _leaves(_dry_run(twin.train()))
    except Exception:  # such as a kernel that is only for GPUs. The other checks still apply
        return set(weights), set()
    inside = {name for name in weights if inner[name] in leaves}
    # Where each expert is a module, only the chosen ones are called. The others are as those are.
    for name in weights:
        if (item := re.fullmatch(r"(.*experts\.)(\w*\d+)(\..*)", name)) and item[1] + item[2] not in called:
            inside |= {name} if any(n.startswith(item[1]) and n.endswith(item[3]) for n in inside) else set()
    return inside, {name for name in weights if outer[name] in leaves}


def _dry_run(model: Any) -> Tensor:
    """The logits. What Transformers says of its slow kernels for the CPU is not shown."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng([]), torch.enable_grad(), _WithoutProducts():
            return model(input_ids=torch.ones(1, 8, dtype=torch.long, device="cpu"), use_cache=False).logits
    finally:
        logging.set_verbosity(verbosity)


def _show(key: str, tensor: Tensor, module: nn.Module, *_: object) -> None:
    parameter_slots(module)[key] = tensor


def _leaves(tensor: Tensor) -> set[Tensor]:
    nodes: list[Any] = [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = {before for before, _ in node.next_functions if before is not None} - seen
        seen |= new
        nodes += new
    return {node.variable for node in nodes if hasattr(node, "variable")}


class _WithoutProducts(TorchDispatchMode):
    """Matrix products give zeros, so that a model of any size runs in moments. Autograd still records them."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket not in _PRODUCTS:
            return operator(*args, **kwargs or {})
        left, right = args[1:3] if operator.overloadpacket in (_aten.addmm, _aten.baddbmm) else args[:2]
        return left.new_zeros(*left.shape[:-1], right.shape[-1])
