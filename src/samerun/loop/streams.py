"""Holds the ranks to reading one and the same stream."""

import logging

from samerun.data.batches import Position
from samerun.data.loading import Feed
from samerun.errors import InputError
from samerun.layouts.world import Channel

logger = logging.getLogger("samerun")


def require_same_stream(feed: Feed, position: Position, hosts: Channel) -> None:
    """A stream that ends on one rank first has been split by rank, and samples would be lost."""
    mine = [position.epoch, position.place, position.fingerprint]
    bounds = hosts.largest([*mine, *(-value for value in mine)])
    same_epoch, same_place, same_start = (most == -least for most, least in zip(bounds[:3], bounds[3:], strict=True))
    rule = "Every rank must read the same stream: samerun deals its samples to the ranks, so do not split it by rank."
    if not (same_epoch and same_place):
        raise InputError(f"Task.{feed.source.name} ended on one rank before another. {rule}")
    # No error, since a sample may hold something harmless that differs, such as the name of a local file.
    if not same_start and hosts.group is not None and hosts.group.rank() == 0:
        logger.warning("Task.%s gave the ranks different first samples. %s", feed.source.name, rule)
