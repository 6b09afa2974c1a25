"""All that differs between the supported releases of PyTorch, from 2.11, and of Transformers, from 5.17.

`.ci/run` tests both ends of that range. When a floor rises, delete what only the old release needed.
What differs in Inductor is in `inductor.py`, as importing that takes seconds.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer


def forget_failed_pass(root: Any) -> None:
    """Leave FSDP as it is between steps, after `batch.micro: auto` has run out of memory. 2.11 has no public way."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    shared, traffic = (state := root._get_fsdp_state())._state_ctx, state._comm_ctx
    for each in shared.all_states:
        each._training_state = idle = type(each._training_state).IDLE
        if group := each._fsdp_param_group:
            group.finalize_backward()
            group._training_state, group._partial_reduce_output = idle, None
            group._to_sharded()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    traffic.post_forward_order.clear()
    traffic.all_gather_state = traffic.reduce_scatter_state = shared.iter_forward_root = None
    shared.post_backward_final_callback_queued = False


def all_gather_flat(output: Tensor, mine: Tensor, group: Any, async_op: bool) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(output, mine, group=group, async_op=async_op)


def has_fused_kernel(kind: type[Optimizer], tensors: Iterable[Tensor]) -> bool:
    """For an optimizer that takes `fused`. The fused Adagrad of 2.11 refuses CUDA."""
    is_refused = issubclass(kind, torch.optim.Adagrad) and torch.__version__ < "2.14"
    return not is_refused or all(tensor.is_cpu for tensor in tensors)


def needs_eager_attention(config: Any) -> bool:
    """Whether a Transformers model caps its attention scores. In 5.17 its default, sdpa, drops the cap in silence."""
    return config.model_type == "gemma2" and bool(config.attn_logit_softcapping)
