"""How a launched process finds the others."""

import os
from datetime import timedelta

import torch.distributed as dist

from samerun.errors import InputError
from samerun.processes import STORE_VARIABLE, Launch, exit_with_parent

_PARENT = os.getppid()


def connect(launch: Launch, timeout: timedelta) -> dist.Store:
    if launch.size == 1:
        return dist.HashStore()
    if path := os.environ.get(STORE_VARIABLE):
        return dist.FileStore(path, launch.size)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(_PARENT)
    for variable in ("MASTER_ADDR", "MASTER_PORT"):
        if variable not in os.environ:
            raise InputError(f"WORLD_SIZE is {launch.size}, but {variable} is not set. Launch with torchrun.")
    # Ranks may start minutes apart, however short parallel.timeout is.
    timeout = max(timeout, timedelta(minutes=10))
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.size, timeout=timeout))
    # torchrun keeps its store over a restart, and with it the addresses of the dead ranks.
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
