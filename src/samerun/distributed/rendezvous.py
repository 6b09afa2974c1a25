"""How a launched process finds the others."""

import os
import re
import secrets
import time
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from samerun.distributed.launch import STORE_VARIABLE, Launch, number_in
from samerun.distributed.processes import exit_with_parent
from samerun.errors import InputError, TrainingError, listing

_PARENTS = {os.getpid(): os.getppid()}
"""Noted early, since a launcher may be gone by the time its rank joins."""
_SLURM_PORTS = range(20000, 30000)
"""Below those that Linux gives to outgoing connections."""
_POLL_SECONDS = 0.02


@cache
def exit_with_torchrun() -> None:
    """Its ranks would outlive a torchrun that is killed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(_PARENTS.get(os.getpid(), os.getppid()))


def connect(launch: Launch, timeout: timedelta) -> dist.Store:
    """A store that no earlier attempt has used."""
    if launch.size == 1:
        return dist.HashStore()
    if path := os.environ.get(STORE_VARIABLE):
        return dist.FileStore(path, launch.size)
    # Ranks may start minutes apart, however short parallel.timeout is.
    timeout = max(timeout, timedelta(minutes=10))
    host, port = address(launch)
    try:
        url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        store, _, _ = next(dist.rendezvous(url, launch.rank, launch.size, timeout=timeout))
        attempt = (
            _publish_attempt(store, launch.size, timeout) if launch.rank == 0 else _receive_attempt(store, launch.rank)
        )
    except dist.DistError as error:
        raise TrainingError(
            f"Rank {launch.rank} could not meet the others at {host}, port {port}: {str(error).splitlines()[0]}\n"
            "Set MASTER_ADDR to rank 0's host, and MASTER_PORT to a port that is free there."
        ) from error
    return dist.PrefixStore(attempt, store)


def address(launch: Launch) -> tuple[str, int]:
    """Where the ranks meet."""
    host, port = os.environ.get("MASTER_ADDR"), number_in("MASTER_PORT")
    if launch.is_slurm:
        host = host or _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        # Jobs that share a host have near ids, and so have the steps of one job.
        port = port or _SLURM_PORTS[(number_in("SLURM_JOB_ID") * 101 + number_in("SLURM_STEP_ID")) % len(_SLURM_PORTS)]
    if not (host and port):
        raise InputError(
            f"This process is one of {launch.size} ranks, but {'MASTER_PORT' if host else 'MASTER_ADDR'} is not set. "
            "Launch with torchrun or srun."
        )
    return host.strip("[]"), port


def _first_host(node_list: str) -> str:
    """gpu03, of Slurm's "gpu[03-05,09],cpu1"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]


# torchrun keeps its store over a restart, and with it the addresses of the dead ranks. Its restart count cannot
# tell the attempts apart, as each host counts for itself. So rank 0 makes up a name for the attempt, and each
# rank asks for it under a key that is new too.


def _publish_attempt(store: dist.Store, size: int, timeout: timedelta) -> str:
    attempt, deadline = secrets.token_hex(8), time.monotonic() + timeout.total_seconds()
    absent = list(range(1, size))
    while absent := [rank for rank in absent if not store.check([f"{attempt}/here/{rank}"])]:
        if time.monotonic() > deadline:
            raise TrainingError(f"Rank {listing(map(str, absent))} did not start within {timeout}.")
        for rank in absent:
            if store.check([f"samerun/asks/{rank}"]):
                store.set(store.get(f"samerun/asks/{rank}").decode(), attempt)
        time.sleep(_POLL_SECONDS)
    store.set(f"{attempt}/complete", "")
    return attempt


def _receive_attempt(store: dist.Store, rank: int) -> str:
    key = secrets.token_hex(8)
    store.set(f"samerun/asks/{rank}", key)
    attempt = store.get(key).decode()
    store.set(f"{attempt}/here/{rank}", "")
    store.wait([f"{attempt}/complete"])
    return attempt
