"""The private names that training relies on, mostly PyTorch's. tests/test_internals.py fails if one changes.

Pipelines and `plan` keep theirs beside them, as importing those takes seconds. The `torch._foreach_*`
functions are documented, and used where they are needed.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from samerun.internals.releases import naming_missing_names

with naming_missing_names():
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch.nn.utils.parametrizations import _SpectralNorm
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map_only as tree_map_only
    from torch.utils._triton import has_triton as has_triton

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def stop_workers(batches: Any) -> None:
    """End the workers of a DataLoader's iterator now. They would live as long as a traceback refers to it."""
    batches._shutdown_workers()


def pass_for_the_main_process() -> None:
    """Have `get_worker_info` give None in this worker."""
    torch.utils.data._utils.worker._worker_info = None


def stages_of_datasets(stream: Any) -> list[str]:
    """The names of the stages in a stream of the `datasets` library, or in those that `stream` has as attributes."""
    stages = [vars(held).get("_ex_iterable") for held in (stream, *_attributes(stream)) if _attributes(held)]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())])
    return [type(stage).__name__ for stage in stages if stage is not None]


def _attributes(value: Any) -> list[Any]:
    return list(getattr(value, "__dict__", {}).values())


def offset_of(distributed: Any) -> tuple[int, ...]:
    """Where a DTensor's local values start in the whole tensor."""
    (chunk,) = distributed.__create_chunk_list__()
    return tuple(chunk.offsets)


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as recomputation, already packs the tensors that are saved for backward."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def may_hook_saved_tensors() -> bool:
    """Not inside `torch.func`'s transforms, nor where that would displace other hooks."""
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and not has_saved_tensor_hooks()


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def has_step_hooks() -> bool:
    """Whether a hook is registered for the `step` of every optimizer."""
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def is_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_last_backward() -> bool:
    """Whether the backward pass that is running frees its graph, so that no other can come through it."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dict that holds a module's own parameters. Unlike `setattr`, it takes any object."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """A module's own buffers, with those that are None."""
    return module._buffers


def gradient_hooks(tensor: Tensor) -> tuple[list[Any], list[Any]]:
    """Those of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list(before.values()) if before else [], list(after.values()) if after else []


def storage_id(tensor: Tensor) -> int:
    """Changes when `data` is assigned, also for a DTensor."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def graph_nodes_so_far() -> int:
    """How many autograd has made on this thread. Of those that are ready, a backward pass runs the newest first."""
    return torch._C._autograd._get_sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call it as the backward pass that is running ends, before any that is given later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_transformed() -> bool:
    """Whether this is inside one of `torch.func`'s transforms."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack() if is_transformed() else nullcontext()


def collectives_so_far(group: Any) -> int:
    backends = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}  # gloo's once
    return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def spectral_norms_of(module: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
    """A weight, its left and right vectors, and the dimension of its outputs, for either form of `spectral_norm`."""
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
    """Run the kernel of fused Adam or AdamW on one parameter group. It does not advance the step counts."""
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
    """Not so while the compiler or a plan traces the code."""
    return not (torch.compiler.is_compiling() or torch._subclasses.fake_tensor.is_fake(tensor) or tensor.is_meta)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def _patched(config: Any, **values: object) -> Iterator[None]:
    """Quicker than the config's own `patch`, and it reads each name here, where a missing one can be told."""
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

    Under DDP the compiler would cut a graph at each bucket, to overlap the sums. Blocks are small enough for that.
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
    """Call compiled code so that it leaves its saved tensors intact, and allows several backward passes."""
    import torch._functorch.config

    with _patched(torch._functorch.config, donated_buffer=False):
        output = compiled(*args)
    if metadata := getattr(getattr(output.grad_fn, "_forward_cls", None), "metadata", None):
        # It is now None, which a backward pass that comes from the compile cache takes for a donation.
        metadata.bw_donated_idxs = metadata.bw_donated_idxs or []
    return output


def without_function_mode(kinds: tuple[type, ...]) -> AbstractContextManager[Any]:
    """Leaves the innermost `TorchFunctionMode` for a while, if it is of these kinds."""
    is_ours = isinstance(torch.overrides._get_current_function_mode(), kinds)
    return torch.overrides._pop_mode_temporarily() if is_ours else nullcontext()


def makes_tensors(function: Any) -> bool:
    """Whether it is one of those that `with torch.device(...)` gives its device to."""
    from torch.utils._device import _device_constructors

    return function in _device_constructors()


def shallow_copy(module: nn.Module) -> nn.Module:
    """One whose parameters, buffers and children can be replaced without touching the original."""
    clone = object.__new__(type(module))
    vars(clone).update(
        vars(module), **{key: dict(vars(module)[key]) for key in ("_parameters", "_buffers", "_modules")}
    )
    return clone


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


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
