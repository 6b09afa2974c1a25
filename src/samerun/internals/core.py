"""The private names that a step relies on, mostly PyTorch's.

Those for compiling, pipelines and `plan` have files of their own, as importing them takes seconds.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from samerun.internals.releases import naming_missing_names

with naming_missing_names():
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch.nn.utils.parametrizations import _SpectralNorm
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    from torch.utils import _python_dispatch, _pytree, _triton

    TorchDispatchMode = _python_dispatch.TorchDispatchMode
    """The way that PyTorch's manual gives to see every operator, though its module is private."""
    tree_leaves = _pytree.tree_leaves
    """It knows the containers that libraries register with PyTorch, such as Transformers' outputs."""
    tree_map_only = _pytree.tree_map_only
    """As `tree_leaves`."""
    has_triton = _triton.has_triton
    """Inductor's own test, which also asks whether Triton supports the GPU."""
    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    """Unlike the public function, it gives the log-sum-exp, so that a backward pass can be run in chunks."""
    cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    """The backward pass of `cpu_attention`."""
    grouped_mm = torch.ops.aten._grouped_mm
    """The operator that a dispatch mode sees for the public function of that name."""
    loss_functions: Any = torch._C._nn
    """Where `cross_entropy` and `nll_loss` look up their C functions. A function mode would slow every operator."""
    without_subclasses: Any = torch._C.DisableTorchFunctionSubclass
    """For a `__torch_function__` that gives plain tensors. The inherited one would convert each result."""
    function_modes = torch.overrides._get_current_function_mode_stack
    """The torch function modes that are on, outermost first. A recomputation would not be in them by itself."""

RESET_METHODS = "reset_parameters", "_reset_parameters"
"""The methods that initialise a module. `nn.MultiheadAttention` and `nn.Transformer` have only the private one."""

is_backward: Callable[[], bool] = partial(getattr, ModuleTracker(), "is_bw")
"""Whether a backward pass is running. This is public, and stands here beside the private questions about that pass."""


def process_groups() -> list[Any]:
    """All that this process belongs to, the user's and DeepSpeed's too. PyTorch has no public list."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def abort_process_groups() -> None:
    """Aborts all of NCCL's communicators as one group. Aborted one by one, they could wait for each other."""
    torch.distributed.distributed_c10d._abort_process_group()


def stop_workers(batches: Any) -> None:
    """End the workers of a DataLoader's iterator now. They would live as long as a traceback refers to it."""
    batches._shutdown_workers()


def pass_for_the_main_process() -> None:
    """Have `get_worker_info` give None in this worker, so that `datasets` shuffles as it does without workers."""
    torch.utils.data._utils.worker._worker_info = None


def stages_of_datasets(stream: Any) -> list[str]:
    """The names of the stages in a stream of the `datasets` library, or in those that `stream` has as attributes.

    Nothing public tells whether such a stream shuffles, which decides how it can be resumed.
    """
    stages = [vars(held).get("_ex_iterable") for held in (stream, *_attributes(stream)) if _attributes(held)]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())])
    return [type(stage).__name__ for stage in stages if stage is not None]


def _attributes(value: Any) -> list[Any]:
    return list(getattr(value, "__dict__", {}).values())


def offset_of(distributed: Any) -> tuple[int, ...]:
    """Where a DTensor's local values start in the whole tensor. It tells that only to PyTorch's checkpointing."""
    (chunk,) = distributed.__create_chunk_list__()
    return tuple(chunk.offsets)


def saved_tensor_hook() -> Callable[[Tensor], object] | None:
    """The innermost hook that packs saved tensors, of which each checkpoint has its own. Nothing public reads it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def may_hook_saved_tensors() -> bool:
    """Not inside `torch.func`'s transforms, nor where that would displace other hooks."""
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and not saved_tensor_hook()


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place. To compare its values instead would cost a copy and a GPU sync."""
    return tensor._version


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of its non-persistent buffers. `state_dict` would tell, but it makes fsdp reshard the weights."""
    return module._non_persistent_buffers_set


def has_step_hooks() -> bool:
    """Whether a hook is registered for the `step` of every optimizer. `fused_adam` would not call it."""
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def is_profiling() -> bool:
    """`record_function` is slow even while no profiler runs, and nothing public tells whether one does."""
    return torch.autograd._profiler_enabled()


def is_last_backward() -> bool:
    """Whether the backward pass that is running frees its graph, so that what it has saved may be overwritten."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own parameters. Unlike `setattr`, it takes any object."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict that holds a module's own buffers. Unlike `named_buffers`, it has those that are None."""
    return module._buffers


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook` and of `register_post_accumulate_grad_hook`, which nothing public lists."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list(before.values()) if before else [], list(after.values()) if after else []


def storage_id(tensor: Tensor) -> int:
    """Changes when `data` is assigned. Unlike `data_ptr`, it also serves for a DTensor and a meta tensor."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def graph_nodes_so_far() -> int:
    """How many autograd has made on this thread.

    Of the nodes that are ready, a backward pass runs the newest first, so this foretells the order of its collectives.
    """
    return torch._C._autograd._get_sequence_nr()


def is_transformed() -> bool:
    """Whether this is inside one of `torch.func`'s transforms, where hooks and tensor subclasses do not work."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[Any]:
    """For gathering a sharded weight inside such a transform, which refuses to change a tensor from outside."""
    return temporarily_clear_interpreter_stack() if is_transformed() else nullcontext()


def collectives_so_far(group: Any) -> int:
    """Shows that the user's code has called one, without patching `torch.distributed`."""
    backends = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}  # gloo's once
    return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def spectral_norms_of(module: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """A weight, its left and right vectors, and the dimension of its outputs, for either form of `spectral_norm`.

    An EMA must compute the vectors anew, and neither form has a public name for them.
    """
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
            yield weight, left, right, hook.dim
    if isinstance(module, nn.utils.parametrize.ParametrizationList) and hasattr(module, "original"):
        first: Any = module[0]
        if isinstance(first, _SpectralNorm) and hasattr(first, "_u"):
            yield module.original, first._u, first._v, first.dim


def fused_adam(
    group: dict[str, Any],
    gradients: list[Tensor],
    states: list[list[Tensor]],
    grad_scale: Tensor | None,
    found_inf: Tensor,
) -> None:
    """Run the kernel of fused Adam or AdamW on one parameter group. It does not advance the step counts.

    For a small model, the public `torch.optim.adam.adam` spends longer on the host than the kernel takes.
    """
    kernel: Any = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    kernel(
        group["params"],
        gradients,
        *states,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=group["amsgrad"],
        maximize=group["maximize"],
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def holds_values(tensor: Tensor) -> bool:
    """Not so while the compiler or `plan` traces the code. Nothing public tells a fake tensor from a real one."""
    return not (torch.compiler.is_compiling() or torch._subclasses.fake_tensor.is_fake(tensor) or tensor.is_meta)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself. A saved-tensor hook gets only a view, such as a transpose."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def _patched(config: Any, **values: object) -> Iterator[None]:
    """Quicker than the config's own `patch`, and it reads each name here, where a missing one gets a clear error."""
    before = {name: old for name, value in values.items() if (old := getattr(config, name)) != value}
    try:
        for name in before:
            setattr(config, name, values[name])
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)


@contextmanager
def compiler_settings(graph_limit: int, is_static: bool, cache_tag: str) -> Iterator[None]:
    """For one call of compiled code, which takes the oldest graph that fits.

    `torch.compile` has no options for these, and left alone it picks a graph by what the process has run before.
    Under DDP the compiler would also cut a graph at each bucket to overlap the sums, which blocks do not need.
    """
    dynamo, public = torch._dynamo.config, torch.compiler.config
    frames: Any = torch._C._dynamo.eval_frame
    settings = {
        "recompile_limit": max(graph_limit, dynamo.recompile_limit),
        "accumulated_recompile_limit": max(graph_limit, dynamo.accumulated_recompile_limit),
        "automatic_dynamic_shapes": dynamo.automatic_dynamic_shapes and not is_static,
        "optimize_ddp": False,
    }
    with _patched(dynamo, **settings), _patched(public, cache_key_tag=public.cache_key_tag + cache_tag):
        frames._set_lru_cache(False)
        try:
            yield
        finally:
            frames._set_lru_cache(True)


def without_donated_buffers(compiled: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call compiled code so that it leaves its saved tensors intact, which zero-bubble's two backward passes need."""
    import torch._functorch.config

    with _patched(torch._functorch.config, donated_buffer=False):
        output = compiled(*args)
    if metadata := getattr(getattr(output.grad_fn, "_forward_cls", None), "metadata", None):
        # It is now None, which a backward pass that comes from the compile cache takes for a donation.
        metadata.bw_donated_idxs = metadata.bw_donated_idxs or []
    return output


def without_function_mode(kinds: tuple[type, ...]) -> AbstractContextManager[Any]:
    """Leaves the innermost `TorchFunctionMode` for a while, if it is of these kinds. A mode has no public pause."""
    is_ours = isinstance(torch.overrides._get_current_function_mode(), kinds)
    return torch.overrides._pop_mode_temporarily() if is_ours else nullcontext()


def makes_tensors(function: Any) -> bool:
    """Whether it is one of those that `with torch.device(...)` gives its device to, which PyTorch lists in private."""
    from torch.utils._device import _device_constructors

    return function in _device_constructors()


def shallow_copy(module: nn.Module) -> nn.Module:
    """Unlike with `copy.copy`, its parameters, buffers and children can be replaced without touching the original."""
    clone = object.__new__(type(module))
    vars(clone).update(
        vars(module), **{key: dict(vars(module)[key]) for key in ("_parameters", "_buffers", "_modules")}
    )
    return clone


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's children. Unlike `named_children`, it has every name of a shared one."""
    return module._modules


def forward_hook_slots(module: nn.Module) -> dict[int, Any]:
    """The dict that holds its forward hooks. In public, a hook can be removed only by the code that added it."""
    return module._forward_hooks


def arguments_of(operator: Any) -> list[Any]:
    """The names of an operator's arguments, and which of them it writes to, are only in its private schema."""
    return operator._schema.arguments


def may_break_graph() -> bool:
    """Whether the compiler is tracing code that need not be one graph. Under `fullgraph`, a break is an error."""
    from torch._dynamo.symbolic_convert import tls

    tracer = getattr(tls, "current_tx", None)
    return tracer is not None and not tracer.one_graph


@cache
def keep_from_compiler(subclass: Any) -> None:
    """Operators on tensors of this subclass are run as they are. `torch.compiler.disable` alone does not do that."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)
    subclass.__torch_function__ = classmethod(torch.compiler.disable(subclass.__torch_function__.__func__))


def import_dynamo() -> None:
    """Every optimizer imports it, which takes seconds. A process that does so before it forks spares its children."""
    importlib.import_module("torch._dynamo")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether it is what `torch.compile(module)` returns. That class has no public name."""
    return hasattr(module, "_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`, which nothing public reports."""
    return is_compile_wrapper(module) or bool(vars(module).get("_compiled_call_impl"))


def hook_count(module: nn.Module) -> int:
    """Of all kinds, on the module itself. Hooks cannot be listed in public."""
    return sum(len(vars(module)[name]) for name in _HOOK_TABLES)


_HOOK_TABLES = [name for name in vars(nn.Module()) if name.endswith("_hooks")]


class CountsAsParameter:
    """A mixin that makes a tensor subclass pass `isinstance(tensor, nn.Parameter)`, even if it is no leaf."""

    _is_param = True


def is_inside_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, such as a reentrant checkpoint.

    Like `no_grad` that turns gradients off, and no public name tells the two apart. Only it turns off forward mode too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
