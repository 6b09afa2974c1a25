"""Who writes what of a checkpoint.

A rank's *twins* are the ranks that differ from it only along `ddp`. They hold the same state, and each writes a share
of it. So a twin can stand in for a rank that is lost.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from samerun.checkpoint.meeting import Meeting
from samerun.distributed.cpu_group import CpuGroup
from samerun.tensors.shards import Shard


@dataclass(frozen=True)
class Team:
    rank: int = 0
    twins: Sequence[int] = (0,)
    """With this rank."""
    stand_ins: Sequence[int] = (0,)
    """For each rank, the one that writes its share. Usually that is itself."""
    ranks: CpuGroup | Meeting = field(default_factory=CpuGroup)
    """While the state is copied."""
    writers: CpuGroup | Meeting = field(default_factory=CpuGroup)
    """While it is written, in the background. Their first commits the checkpoint."""

    @property
    def is_first(self) -> bool:
        """Whether this rank writes what only rank 0 would."""
        return self.stand_ins[0] == self.rank

    def share_of(self, name: str, shard: Shard) -> int | None:
        """If this rank writes the shard, the rank to whose share it belongs. Hashing its name balances the shares."""
        number, copy = divmod(zlib.crc32(name.encode()), shard.copies)
        owner = self.twins[number % len(self.twins)]
        return owner if copy == shard.copy and self.stand_ins[owner] == self.rank else None
