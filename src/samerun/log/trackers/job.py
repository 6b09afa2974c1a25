"""What the sender is told, and what it needs of a tracker's client."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

Line = dict[str, Any]


@dataclass(frozen=True)
class Job:
    kind: str
    id: str
    """The same in all launches of a run."""
    name: str | None
    folder: str | None
    """The run's, if it is local."""
    options: dict[str, Any]
    """For the client alone, as they may hold a password."""
    settings: dict[str, Any]
    is_finished: bool
    """If so, these settings are not those that trained, and replace none."""
    parent: int


class Client(Protocol):
    """Making one opens the tracker's run. After any error, a new one is made."""

    def send(self, lines: Sequence[Line]) -> None:
        """All but the values that the tracker has: a resume repeats the steps since its checkpoint."""

    def close(self, status: str) -> None:
        """`status` is finished, stopped or failed."""
