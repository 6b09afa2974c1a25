"""What ranks tell each other about where they are in a stream."""

from dataclasses import replace

from samerun.data.batches import Position
from samerun.data.sources import DataSource
from samerun.distributed.world import World
from samerun.errors import InputError


def agreed_position(source: DataSource, position: Position, world: World) -> Position:
    """After a step, as any rank could save it."""
    if source.has_lanes:
        return replace(position, stream_state=world.cpu_group.largest(position.stream_state))
    if source.is_stream:
        require_same_stream(source, position, world)
    return position


def require_same_stream(source: DataSource, position: Position, world: World) -> None:
    """Of a stream that has been split by rank, most samples would be lost."""
    mine = [position.epoch, position.place, position.checksum or 0]
    bounds = world.error_sync.check(*mine, *(-value for value in mine))
    same_epoch, same_place, same_start = (most == -least for most, least in zip(bounds[:3], bounds[3:], strict=True))
    if not (same_epoch and same_place and same_start):
        problem = (
            "gave the ranks different samples" if same_epoch and same_place else "ended on one rank before another"
        )
        raise InputError(
            f"Task.{source.name} {problem}. Every rank must read the same stream, as samerun deals out its samples.\n"
            "Remove its split by rank, such as split_dataset_by_node; give a WebDataset nodesplitter=None. Seed any "
            "generator of its own. To have each rank read only its part, use samerun.Shards."
        )
