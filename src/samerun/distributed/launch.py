"""How this process was launched."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from samerun.errors import InputError

STORE_VARIABLE = "SAMERUN_STORE"
"""Set for local ranks: a file through which they meet, so that no port is opened for that."""


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    """None if the launcher does not tell."""
    is_external: bool = False
    """Whether some launcher started this process as a rank."""
    is_slurm: bool = False
    """Whether that launcher is `srun` itself, and not one that `srun` started."""

    @classmethod
    def find(cls) -> "Launch":
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            local_rank = number_in("LOCAL_RANK") if "LOCAL_RANK" in os.environ else None
            return cls(number_in("RANK"), number_in("WORLD_SIZE"), local_rank, is_external=True)
        # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is no step. Neither a step's only task
        # nor a shell from `srun --pty` has other ranks to join, so these may start their own.
        if (size := number_in("SLURM_STEP_NUM_TASKS")) > 1 and not _is_under_interactive_shell():
            return cls(number_in("SLURM_PROCID"), size, number_in("SLURM_LOCALID"), is_external=True, is_slurm=True)
        return cls()


def _is_under_interactive_shell() -> bool:
    """Whether this step's task is a shell from `srun --pty` or `salloc`, and this process was started from it.

    SLURM_PTY_PORT alone does not tell, as the tasks of an `srun` in that shell inherit it. But they have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    step, pid = f"SLURM_STEP_ID={os.environ.get('SLURM_STEP_ID')}".encode(), os.getpid()
    with suppress(OSError):  # the walk ends at Slurm's daemon, whose environment is not ours to read
        while step in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent, _, session, terminal = map(int, fields[1:5])
            if terminal and session != os.getpid():
                return True
            pid = parent
    return False


def number_in(variable: str) -> int:
    text = os.environ.get(variable, "0")
    if not text.strip().isdecimal():
        raise InputError(f"The environment variable {variable} is {text!r}. Unset it, or make it a whole number.")
    return int(text)
