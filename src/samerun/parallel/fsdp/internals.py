"""The private names of FSDP through which samerun has a say in when a block is gathered, reduced and freed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from samerun.internals import compat


def make_root(root: Any) -> None:
    """Else the first block to be called alone would take itself for the root. A forward would gather weights."""
    compat.fsdp_internals(root)[0]._lazy_init()


def gathered_copies(module: Any) -> dict[Tensor, Tensor]:
    """By a module's own sharded parameters: the whole ones that get its gradients, from its first gather on."""
    group = compat.fsdp_internals(module)[1]
    held = group.fsdp_params if group else ()
    return {each.sharded_param: each._unsharded_param for each in held if hasattr(each, "_unsharded_param")}


def shards_to_gather(module: Any) -> list[tuple[nn.Module, str, int]]:
    """In the order of its all-gather: each parameter's module and name there, and the values of a padded shard."""
    return [
        (each._module_info.module, each._module_info.param_name, each.padded_sharded_param_size.numel())
        for each in compat.fsdp_internals(module)[1].fsdp_params
    ]


def before_reducing(module: Any, take: Callable[[dict[Tensor, Tensor]], None]) -> None:
    """`take` gets the gathered copies. FSDP reduces only the gradients that it leaves on them."""
    if (group := compat.fsdp_internals(module)[1]) is not None:
        reduce = group.post_backward

        def post_backward(*_: object) -> None:
            take(gathered_copies(module))
            reduce()

        group.post_backward = post_backward


class Controls:
    def __init__(self, unit: Any, is_held: Callable[[], bool], on_backward: Callable[[], bool]) -> None:
        """FSDP neither frees nor reduces the unit while it `is_held`. `on_backward` is called as a backward pass
        comes to its outputs, and tells whether FSDP is to learn of that."""
        self._state, group = compat.fsdp_internals(unit)
        self._group, enter, reshard, reduce = group, self._state._pre_backward, group.reshard, group.post_backward
        self._is_reopened = False
        self._state._pre_backward = lambda gradient: enter(gradient) if on_backward() else gradient
        group.reshard = lambda: None if is_held() else reshard()
        group.post_backward = lambda *_: None if is_held() else reduce()

    @staticmethod
    def has_parameters(unit: Any) -> bool:
        return compat.fsdp_internals(unit)[1] is not None

    def enter_backward(self, gradient: Tensor) -> None:
        self._state._pre_backward(gradient)

    def note_recomputation(self) -> None:
        """A reentrant checkpoint may call a block that this backward pass has reduced. FSDP would not do so again."""
        self._is_reopened |= self._group._training_state.name == "POST_BACKWARD"

    def end_backward(self) -> None:
        """Before FSDP's last callback."""
        if self._is_reopened:
            self._group._training_state, self._is_reopened = type(self._group._training_state).PRE_BACKWARD, False

    def leave_backward(self, _gradient: Tensor) -> None:
        if self._group._training_state.name == "PRE_BACKWARD":
            self._group.post_backward()
