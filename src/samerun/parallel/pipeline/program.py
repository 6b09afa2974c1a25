"""A rank's passes in a step, with the sends and receives between them."""

from collections import Counter, deque
from typing import NamedTuple

from samerun.internals.pipelining import order_of_passes

_DURATIONS = {"F": 1, "B": 2, "I": 1, "W": 1}


class Action(NamedTuple):
    kind: str
    """F, B, I or W, as in `order_of_passes`; or send or receive."""
    stage: int
    slot: int
    """The micro-batch's place among this data rank's."""
    peer: int = -1
    """The stage at the other end of a send or a receive."""


def program(schedule: str, ranks: int, chunks: int, micro_batches: int, splits_backward: bool) -> list[list[Action]]:
    """Each rank's actions."""
    actions = timeline(schedule, ranks, chunks, micro_batches, splits_backward)
    return [[action for action in actions if action.stage % ranks == rank] for rank in range(ranks)]


def timeline(schedule: str, ranks: int, chunks: int, micro_batches: int, splits_backward: bool) -> list[Action]:
    """All ranks' actions, in the order in which they happen in a simulated step.

    All ranks thus take their transfers from one sequence, and would not deadlock even if every send blocked.
    NCCL needs that: it matches messages by their order, and a send holds up all that follow it to that rank.
    """
    order = order_of_passes(schedule, ranks, chunks, micro_batches)
    if not splits_backward:
        order = [[("B" if kind == "I" else kind, stage) for kind, stage in row if kind != "W"] for row in order]
    queues, free_at = [deque(row) for row in order], [0] * ranks
    done: Counter[tuple[str, int]] = Counter()
    sent_at: dict[tuple[int, int, int], int] = {}
    events: list[tuple[int, bool, Action]] = []

    def advance(rank: int) -> bool:
        kind, stage = queues[rank][0]
        slot, direction = done[kind, stage], 1 if kind == "F" else -1
        source, target = (
            other if kind != "W" and 0 <= other < ranks * chunks else None
            for other in (stage - direction, stage + direction)
        )
        ready_at = 0 if source is None else sent_at.get((source, stage, slot))
        if ready_at is None:
            return False
        start = max(free_at[rank], ready_at)
        end = free_at[rank] = start + _DURATIONS[kind]
        events.append((start, True, Action(kind, stage, slot)))
        if target is not None:
            sent_at[stage, target, slot] = end
            events.extend(
                (end, False, a) for a in (Action("send", stage, slot, target), Action("receive", target, slot, stage))
            )
        done[queues[rank].popleft()] += 1
        return True

    while any(queues):
        advanced = [advance(rank) for rank in range(ranks) if queues[rank]]
        assert any(advanced), f"PyTorch's {schedule} schedule cannot run {micro_batches} micro-batches"
    events.sort(key=lambda event: event[:2])
    return [action for *_, action in events]
