"""Which of its host's ranks a process is, and which GPU it gets."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch

from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError


class RankInfo(NamedTuple):
    """What one rank sees of its machine."""

    host: str
    local_rank: int | None
    """If the launcher has set it."""
    gpus: tuple[str, ...]


def choose_device(ranks: CpuGroup, local_rank: int | None, keeps_current: bool) -> tuple[torch.device, int]:
    """This rank's device and its local rank. All ranks call it. `keeps_current` is for a GPU that the caller chose."""
    has_gpu = torch.cuda.is_available()
    infos = ranks.gather(RankInfo(socket.gethostname(), local_rank, _visible_gpus() if has_gpu else ()))
    if local_rank is None:
        local_rank = sum(info.host == infos[ranks.rank].host for info in infos[: ranks.rank])
    if not has_gpu:
        return torch.device("cpu"), local_rank
    index = torch.cuda.current_device() if keeps_current else _gpu_indices(infos)[ranks.rank]
    torch.cuda.set_device(index)
    torch.cuda.init()
    return torch.device("cuda", index), local_rank


def _visible_gpus() -> tuple[str, ...]:
    """NCCL lets ranks share a GPU if NCCL_HOSTID puts them on different hosts."""
    uuids = (torch.cuda.get_device_properties(index).uuid for index in range(torch.cuda.device_count()))
    return tuple(f"{os.environ.get('NCCL_HOSTID', '')}{uuid}" for uuid in uuids)


def _gpu_indices(infos: Sequence[RankInfo]) -> list[int]:
    """A launcher may show each rank all of its host's GPUs, some of them, or only its own."""
    sharing: dict[tuple[str, ...], list[int]] = {}
    for rank, info in enumerate(infos):
        sharing.setdefault(info.gpus, []).append(rank)
    indices = [0] * len(infos)
    for gpus, ranks in sharing.items():
        if len(ranks) > len(gpus):
            raise InputError(
                f"layout needs a GPU for each process, but {len(ranks)} processes on {infos[ranks[0]].host} see only "
                f'{len(gpus)}.\nUse a smaller layout, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.',
                "layout",
            )
        given = [index for rank in ranks if (index := infos[rank].local_rank) is not None and index < len(gpus)]
        for rank, index in zip(ranks, given if len(set(given)) == len(ranks) else range(len(ranks)), strict=True):
            indices[rank] = index
    return indices
