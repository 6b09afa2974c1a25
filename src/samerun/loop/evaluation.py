"""Scores the model, and its EMA, on every validation sample once."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from samerun.data.batches import MicroBatch, Position
from samerun.data.loading import Feed
from samerun.errors import InputError
from samerun.layouts import Layout
from samerun.layouts.world import Channel
from samerun.update.ema import Ema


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
    epoch, place, *negated = hosts.largest([position.epoch, position.place, -position.epoch, -position.place])
    if [-epoch, -place] != negated:
        raise InputError(
            f"Task.{feed.source.name} ended on one rank before another. Every rank must read the same stream: "
            "samerun deals its samples to the ranks, so do not split it by rank."
        )
