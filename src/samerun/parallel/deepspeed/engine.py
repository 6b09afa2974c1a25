"""The DeepSpeed engine, set up to do no more than split and exchange. All uses of its private names are here."""

import math
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun.config.parallel import Parallel
from samerun.device.environment import ignoring, variables
from samerun.distributed.world import World
from samerun.errors import InputError, missing_extra

_LARGEST_BUCKET = 2**25
"""In values. DeepSpeed's default takes 2 GB, however small the model."""

_OLD_NAMES = re.compile(r"`torch\.distributed\.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")
"""Stage 3 calls these, which no user can change."""

_PINNED = -1
"""Stands among the ids of the modules that are using a parameter, so that the engine does not release it."""


def require_deepspeed(device: torch.device) -> None:
    if find_spec("deepspeed") is None:
        raise missing_extra("deepspeed", "The layout deepspeed", "layout")
    # Its logger keeps the stdout that it finds on import, and ours is for results.
    with redirect_stdout(sys.stderr), variables({"DS_ACCELERATOR": device.type}), warnings.catch_warnings():
        import deepspeed

        deepspeed.get_accelerator()


class Holder(nn.Module):
    """Parameters that stage 3 gathers together, as it is called and again in that call's backward pass.

    The engine sees holders in place of the user's modules, which so get none of its hooks.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            self.register_parameter(str(index), parameter)

    def forward(self, token: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        return work(token)

    def pin(self, is_pinned: bool) -> None:
        """The engine does not free pinned parameters before the micro-batch ends."""
        parameter: Any
        for parameter in self.parameters():
            (parameter.ds_active_sub_modules.add if is_pinned else parameter.ds_active_sub_modules.discard)(_PINNED)


class Engine:
    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        rest: Holder,
        blocks: Sequence[Holder],
        settings: Parallel,
        world: World,
    ) -> None:
        import deepspeed

        self.device = world.device
        self.used: set[Tensor] = set()
        """The parameters that have had a gradient on this rank in this step."""
        self._stage, self._offloads, self._world = settings.deepspeed_stage, settings.cpu_offload, world
        self._trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self._arrived: set[Tensor] = set()
        self._sent: set[Tensor] = set()
        self._waiting: deque[nn.Parameter] = deque()
        self._is_last = False
        self._variables = {"LOCAL_RANK": str(world.device.index or 0)}
        if world.device.type == "cpu":
            self._variables["LOCAL_SIZE"] = str(world.size)  # or it starts numactl for each bucket, to count devices

        for parameter in parameters:
            parameter.data, parameter.grad = parameter.data.contiguous(), None
        root, ranks = _Root([rest, *blocks]), _Ranks(world)
        # Left to itself, stage 3 fetches ahead by up to a billion values. One block is enough to hide the wait.
        live_values = _count(rest.parameters()) + 2 * max((_count(unit.parameters()) for unit in blocks), default=0)
        config = _config(settings, world.device, _count(self._trainable), live_values)
        with self._as_launched():
            _adopt_process_group()
            if self._stage == 3:
                deepspeed.zero.Init(root, world.group, config_dict_or_path=config, dtype=torch.float32, mpu=ranks)
            self._engine, self._zero, _, _ = deepspeed.initialize(
                model=root, optimizer=_NoUpdate(self._trainable), config=config, mpu=ranks, dist_init_required=False
            )
        # The engine would reduce gradients as they arrive. Ranks whose samples take different branches of the
        # model would then add up unrelated tensors, or hang. So it is handed them in one order on all ranks.
        self._engine.enable_backward_allreduce = False
        self._reduce = self._zero.reduce_ready_partitions_and_remove_grads
        self._zero.reduce_ready_partitions_and_remove_grads = self._on_gradient

    def close(self) -> None:
        self._engine.destroy()

    @contextmanager
    def _as_launched(self) -> Iterator[None]:
        """DeepSpeed reads what its own launcher sets. Left set, these would mislead other libraries."""
        with variables(self._variables), ignoring(_OLD_NAMES, FutureWarning):
            yield

    # The step

    @contextmanager
    def micro_batch(self, is_last: bool = False) -> Iterator[None]:
        self._arrived, self._sent, self._waiting = set(), set(), deque(reversed(self._trainable))
        self._is_last = is_last
        self._engine.set_gradient_accumulation_boundary(is_last)
        with self._as_launched():
            yield
            if self._stage == 3:
                self._zero.empty_partition_cache()  # the engine's method of this name also runs Python's collector

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        from deepspeed.runtime.zero import partitioned_param_coordinator as coordinator

        # CallOrder keeps the ranks in step without a GPU sync, and leaves the default group to the user's code.
        check = coordinator.assert_ints_same_as_other_ranks
        coordinator.assert_ints_same_as_other_ranks = lambda _: None
        try:
            return self._engine(compute)
        finally:
            coordinator.assert_ints_same_as_other_ranks = check

    def backward(self, total: Tensor | None) -> None:
        if total is not None and total.requires_grad:  # not so for a micro-batch with nothing to count
            self._engine.backward(total)
        if self._stage > 1 or self._is_last:
            self.send(self._waiting)
            self._zero.overlapping_partition_gradients_reduce_epilogue()

    @torch.no_grad()
    def send(self, parameters: Iterable[nn.Parameter]) -> None:
        """Start to sum these gradients over the ranks. All ranks must send the same, in the same order."""
        for parameter in parameters:
            if parameter in self._sent or not parameter.requires_grad:
                continue
            self._sent.add(parameter)
            if parameter.grad is None:
                _give_zero_gradient(parameter)
            else:
                self.used.add(parameter)
            if self._stage == 3:
                self._reduce(parameter)
            else:
                self._zero.setup_buckets()
                self._reduce(parameter, 0)

    def summed_gradients(self, parameters: Sequence[Any]) -> list[Tensor]:
        """This rank's flat part of each, perhaps with padding at its end. Call it once, after the last backward."""
        if self._offloads and self.device.type == "cuda":
            torch.cuda.synchronize()  # the copies to the host did not block
        if self._stage < 3:
            return [p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group).view(-1) for p in parameters]
        means = [self._zero._get_fp32_grad_state_partition(parameter, False)[0] for parameter in parameters]
        if means:
            torch._foreach_mul_(means, self._world.size)  # stage 3 cannot be told to sum
        return means

    def step(self) -> None:
        """Drop the gradients, and bring the working weights up to date with the partitions."""
        self.used.clear()
        self._engine.set_gradient_accumulation_boundary(True)  # a forward may have followed the last backward pass
        self._engine.step()
        if self._zero.overflow:  # its own check, which not all stages can turn off, has cut its step short
            self.spread_weights()

    def _on_gradient(self, parameter: nn.Parameter, _group: int = 0) -> None:
        if parameter in self._sent:
            raise InputError(
                "A parameter got a second gradient in one backward pass, after DeepSpeed had taken the first.\n"
                "Call torch.utils.checkpoint with use_reentrant=False, or set parallel.deepspeed_stage to 1.",
                "parallel.deepspeed_stage",
            )
        if self._stage == 2:
            self._arrived.add(parameter)
            while self._waiting and self._waiting[0] in self._arrived:
                self.send([self._waiting.popleft()])

    # The weights

    def splits(self, parameter: nn.Parameter) -> bool:
        return self._stage == 3 or parameter.requires_grad

    def holds(self, parameter: nn.Parameter) -> bool:
        return not self.splits(parameter) or len(self.weights_of(parameter)[0]) > 0

    def weights_of(self, parameter: Any) -> tuple[Tensor, int]:
        """A view of this rank's stretch of a split parameter's master values, and where it starts."""
        if self._stage < 3:
            if (mapping := parameter._hp_mapping) is None:
                return torch.empty(0), 0
            return mapping.hp_fragment.detach(), mapping.lp_fragment_address.start
        values = parameter.ds_tensor
        if parameter.requires_grad:
            values, _ = self._zero._get_fp32_opt_state_partition(parameter, False)
        start = self._world.rank * len(values)
        return values.detach()[: max(0, parameter.ds_numel - start)], start

    def spread_weights(self) -> None:
        """What the engine's step does after the update. That step itself cannot be taken without gradients."""
        if self._stage < 3:
            with self._as_launched():
                self._zero.update_lp_params()
            return
        self._zero.empty_partition_cache()
        for group in range(len(self._zero.fp16_groups)):
            self._zero._reassign_or_swap_out_partitioned_parameters(group)

    @contextmanager
    def all_weights(self) -> Iterator[None]:
        import deepspeed

        gathered = deepspeed.zero.GatheredParameters(list(self._engine.parameters()), enabled=self._stage == 3)
        with ignoring(_OLD_NAMES, FutureWarning), gathered:
            yield


def whole_shape(parameter: Any) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def _give_zero_gradient(parameter: nn.Parameter) -> None:
    # PyTorch holds a gradient to the parameter's shape, and stage 3 may have emptied that.
    values, zeros = parameter.data, parameter.new_zeros(whole_shape(parameter))
    parameter.data = zeros
    parameter.grad = zeros
    parameter.data = values


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _config(settings: Parallel, device: torch.device, trainable_values: int, live_values: int) -> dict[str, Any]:
    stage, is_cuda = settings.deepspeed_stage, device.type == "cuda"
    bucket = min(_LARGEST_BUCKET, math.ceil(trainable_values / 4))
    # Stage 2 pays for overlap_comm by waiting for the device after each micro-batch. Stage 3 waits either way.
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": is_cuda and stage == 3}
    if settings.cpu_offload:
        for key in ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]:
            zero[key] = {"device": "cpu", "pin_memory": is_cuda}
    elif stage < 3:
        zero["compute_grad_norm"] = False
    if stage == 3:
        zero |= {
            "stage3_max_live_parameters": live_values,
            "stage3_prefetch_bucket_size": live_values,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
            "memory_efficient_linear": False,  # it would replace torch's linear for good, in the whole process
        }
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # required, but only its own loader and counters read it
        "gradient_allreduce_op": "mean" if stage == 3 else "sum",
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},
        "log_level": "error",
    }


def _adopt_process_group() -> None:
    import deepspeed

    # If this table lists its shared-memory collectives, DeepSpeed compiles them, which takes a minute and a
    # compiler. It has no setting for that. Without them it uses the process group.
    names, table = vars(deepspeed.ops), "__compatible_ops__"
    before, names[table] = names.get(table), {}
    try:
        deepspeed.init_distributed(dist_init_required=False)
    finally:
        del names[table]
        if before is not None:
            names[table] = before


class _Root(nn.Module):
    def __init__(self, units: Iterable[Holder]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


class _NoUpdate(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})

    def step(self, closure: Any = None) -> Any:
        """The partitions have been updated already."""


@dataclass(frozen=True)
class _Ranks:
    """What DeepSpeed calls an mpu. Without one, it connects a process group of its own, with its own timeout."""

    world: World

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self.world.group

    def get_data_parallel_rank(self) -> int:
        return self.world.rank

    def get_data_parallel_world_size(self) -> int:
        return self.world.size

    def get_model_parallel_group(self) -> None:
        return None

    def get_model_parallel_rank(self) -> int:
        return 0

    def get_model_parallel_world_size(self) -> int:
        return 1
