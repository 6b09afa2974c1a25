"""Scores the model, and its EMA, on every validation sample once."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice

from samerun.data.batches import MicroBatch
from samerun.data.loading import Feed
from samerun.layouts import Layout
from samerun.loop.streams import require_same_stream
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


def try_out(layout: Layout, feed: Feed) -> None:
    """Run one round without counting it, so that an evaluation that cannot work fails before any step is spent.

    A stream is left alone, since reading a part of it may move it on.
    """
    if not feed.source.is_stream:
        with closing(replace(feed, source=replace(feed.source, workers=0)).once()) as hands:
            layout.evaluate([micro.as_filler() for hand in islice(hands, 1) for micro in hand.micro_batches])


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
