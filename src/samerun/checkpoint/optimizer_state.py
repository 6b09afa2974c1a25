"""An optimizer's state under the names of its parameters, so that any layout can load it."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun.checkpoint import trees
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.saver import Snapshot
from samerun.optim.optimizers import describe, innermost
from samerun.tensors.shards import Shard

logger = logging.getLogger("samerun")

_SCHEDULED = "params", "param_names", "lr", "initial_lr", "weight_decay", "betas", "momentum"
_ON_HOST = "/step", "/mu_product"
"""PyTorch keeps these on the CPU, unless a kernel reads them. All other state is on its parameter's device."""


class OptimizerState:
    """Options come from the settings, so only what the optimizer has made or changed is saved."""

    def __init__(self, optimizer: Optimizer, shards: Mapping[str, Shard], rank: int) -> None:
        self._optimizer, self._shards, self._rank = optimizer, shards, rank
        self._holder = innermost(optimizer)
        self._first_options = copy.deepcopy([_options(group) for group in optimizer.param_groups])
        self._kind = describe(optimizer)

    def save(self, prefix: str, snapshot: Snapshot, /) -> None:
        for name, shard in self._shards.items():
            if snapshot.team.share_of(name, shard) is not None and (state := self._holder.state.get(shard.local)):
                _save_parameter(snapshot, f"{prefix}/{name}", shard, state)
        if snapshot.team.is_first:
            snapshot.add_value(prefix, {"kind": self._kind, **self._shared_state()})

    def load(self, prefix: str, checkpoint: Checkpoint, /) -> None:
        if checkpoint.manifest["state"].get(prefix, {}).get("kind") != self._kind:
            if self._rank == 0:
                logger.warning("The optimizer is not the checkpoint's, so its state starts anew.")
            return
        optimizer, shared = self._optimizer, checkpoint.value(prefix)
        if shared["other"]:
            optimizer.load_state_dict(optimizer.state_dict() | shared["other"])
        self._holder.state.update(shared["state"])
        if len(shared["groups"]) == len(optimizer.param_groups):
            for group, changed in zip(optimizer.param_groups, shared["groups"], strict=True):
                group.update(changed)
        groups = {tensor: group for group in optimizer.param_groups for tensor in group["params"]}
        for name, shard in self._shards.items():
            if (data := checkpoint.manifest["state"].get(f"{prefix}/{name}")) is not None:
                self._holder.state[shard.local] = _load_parameter(checkpoint, name, shard, groups[shard.local], data)

    def _shared_state(self) -> dict[str, Any]:
        """What some of timm's optimizers keep outside their parameters' state, such as a step count."""
        optimizer = self._optimizer
        groups = [
            {key: value for key, value in _options(group).items() if key not in first or _differs(value, first[key])}
            for group, first in zip(optimizer.param_groups, self._first_options, strict=True)
        ]
        return {
            "groups": groups,
            "state": {key: value for key, value in self._holder.state.items() if isinstance(key, str)},
            "other": {k: v for k, v in optimizer.state_dict().items() if k not in ("state", "param_groups")},
        }


def _save_parameter(snapshot: Snapshot, name: str, shard: Shard, state: Any) -> None:
    def keep(key: str, tensor: Tensor) -> None:
        if tensor.shape == shard.local.shape and not key.endswith("/step"):
            snapshot.add_shard(key, shard.like(tensor))
        elif shard.holds_origin:  # such as a step count, which is the same for all shards
            snapshot.add_shard(key, Shard.whole(tensor))

    data = trees.encode(state, name, keep)
    if shard.holds_origin:
        snapshot.index.state[name] = data


def _load_parameter(checkpoint: Checkpoint, name: str, shard: Shard, group: dict[str, Any], data: Any) -> Any:
    def read(key: str) -> Tensor:
        shape, dtype = tuple(checkpoint.manifest["tensors"][key]["shape"]), checkpoint.dtype(key)
        if shape == shard.shape and not key.endswith("/step"):
            # State in the parameter's own type is cast with it if the precision has changed.
            follows = dtype == checkpoint.dtype(f"weights/{name}")
            tensor = torch.empty_like(shard.local, dtype=None if follows else dtype)
            checkpoint.read_into(key, shard.like(tensor))
            return tensor
        is_on_device = not key.endswith(_ON_HOST) or group.get("fused") or group.get("capturable")
        return checkpoint.read(key).to(shard.local.device if is_on_device else "cpu")

    return trees.decode(data, read)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _SCHEDULED}


def _differs(value: Any, first: Any) -> bool:
    return isinstance(value, Tensor) or (not callable(value) and value != first)
