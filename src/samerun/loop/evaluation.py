"""Scores the model, and its EMA, on every validation sample once."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from samerun.data.batches import MicroBatch, Position
from samerun.data.loading import Feed
from samerun.errors import InputError
from samerun.layouts import Layout
from samerun.layouts.world import Channel
from samerun.update.ema import Ema

logger = logging.getLogger("samerun")


def evaluate(layout: Layout, ema: Ema | None, feed: Feed) -> dict[str, float]:
    def score(prefix: str) -> dict[str, float]:
        with closing(feed.once()) as hands:

            def micro_batches() -> Iterator[MicroBatch]:
                for hand in hands:
                    if feed.source.is_stream:
                        require_same_stream(feed, hand.position, layout.world.hosts)
                    yield from hand.micro_batches

            return {f"{prefix}/{name}": mean for name, mean in layout.evaluate(micro_batches()).items()}

    scores = score("val")
    if ema:
        with averaged_weights(layout, ema):
            scores |= score("val_ema")
    return scores


@contextmanager
def averaged_weights(layout: Layout, ema: Ema) -> Iterator[None]:
    """Put the EMA in the model's place for a while."""
    ema.swap()
    try:
        layout.weights_changed()
        yield
    finally:
        ema.swap()
        layout.weights_changed()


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
