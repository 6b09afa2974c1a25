"""How ranks stop waiting for each other when one has failed, and how they learn which one that was.

A rank whose collective fails closes all its connections. The collectives of the ranks that wait for it then fail too,
and so on, until none waits. This is final for the process, as DDP and FSDP cannot be given new groups.
"""

import os
import re
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from samerun.distributed.background import BackgroundCall
from samerun.errors import AnotherRankFailed, TrainingError, listing
from samerun.internals.core import process_groups

_GLOO_FAILURE = re.compile(r"gloo/transport|pair closure|connectFullMesh")
"""Gloo raises plain RuntimeErrors. Words as common as "connection reset" would match the user's own too."""
_UNUSED_TAG = 2**30
_SECONDS_TO_FIND_LOST_RANKS = 3.0
_POLL_SECONDS = 0.05


class Connections:
    """Of this process to all other ranks."""

    def __init__(self) -> None:
        self.is_cut = False
        self.own_error: BaseException | None = None
        """If the cause lies with this rank."""
        self._timed_out, self._other_error = False, ""
        self._lost: list[int] = []
        self._inquiry: BackgroundCall | None = None

    def note_group(self, group: dist.ProcessGroup | None, timeout: timedelta) -> None:
        assert group is not None
        self._store, self._rank, self._size, self._timeout = (
            group.get_group_store(),
            group.rank(),
            group.size(),
            timeout,
        )

    def require_open(self) -> None:
        if self.is_cut:
            raise TrainingError("The ranks have left each other after a failure. Start the job again to go on.")

    def explain(self, error: BaseException) -> bool:
        """Whether this error only follows from a failure elsewhere."""
        return error is not self.own_error and (self.is_cut or is_lost_connection(error))

    def cut(self, timed_out: bool = False) -> None:
        """Any thread may call it."""
        was_cut, self.is_cut, self._timed_out = self.is_cut, True, self._timed_out or timed_out
        for group in () if was_cut else process_groups():
            close(group)

    def give_up(self, error: BaseException, is_own: bool = False) -> None:
        """Cut them after an error in the main thread, and ask in the background which ranks are missing."""
        if self._inquiry:
            return
        if is_own:
            self.own_error, text = error, self.quote(error)
            BackgroundCall(lambda: self._store.set("samerun/error", text)).is_done_within(1)
        self.cut(not is_own and bool(re.search("timed out|timeout", str(error), re.IGNORECASE)))
        self._lost = [0] if self._rank else []  # if the store does not answer, as it is on that rank's host
        self._deadline = time.monotonic() + _SECONDS_TO_FIND_LOST_RANKS
        self._inquiry = BackgroundCall(self._inquire)

    def quote(self, error: BaseException) -> str:
        return f"Rank {self._rank} failed with {traceback.format_exception_only(error)[0].strip()}"

    def cause(self, error: BaseException) -> BaseException:
        """What to raise in place of a collective's error, which names no rank."""
        self.give_up(error)
        assert self._inquiry is not None
        self._inquiry.is_done_within(self._deadline + 1 - time.monotonic())
        if self.own_error:
            return self.own_error
        if self._other_error:
            return AnotherRankFailed(self._other_error)
        waited = f"did not answer within parallel.timeout ({self._timeout.total_seconds():g} seconds)."
        how = waited if self._timed_out else "failed, died or stopped answering."
        # NCCL fails in the same way for causes on this rank.
        seen = f"\nRank {self._rank} saw: {error}" if isinstance(error, dist.DistError) or not self._lost else ""
        who = f"Rank{'s' * (len(self._lost) > 1)} {listing(map(str, self._lost))}" if self._lost else "A rank"
        return TrainingError(f"{who} {how}{seen}")

    def _inquire(self) -> None:
        """The ranks that wait for a lost one all give up at about this time. Those that do not are the cause."""
        store, absent = self._store, list(range(self._size))
        if self._timed_out:
            store.set("samerun/timed-out", "")
        store.set(f"samerun/waiting/{self._rank}", "")
        while len(absent) > 1 and time.monotonic() < self._deadline and not self._other_error:
            time.sleep(_POLL_SECONDS)
            self._lost = absent = [rank for rank in absent if not store.check([f"samerun/waiting/{rank}"])]
            self._timed_out = store.check(["samerun/timed-out"])
            self._other_error = store.get("samerun/error").decode() if store.check(["samerun/error"]) else ""
        if self._rank == 0:
            time.sleep(10 * _POLL_SECONDS)  # the store may end with this process, and the others still read it


connections = Connections()


def close(group: dist.ProcessGroup) -> None:
    """Gloo's `abort` does nothing, but a receive that times out closes all connections of its group."""
    if "gloo" not in dist.get_backend_config(group):
        return
    # Each network interface has connections of its own, and the tag chooses among them.
    for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
        for peer in (peer for peer in range(group.size()) if peer != group.rank()):
            try:
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG + interface).wait(
                    timedelta(milliseconds=1)
                )
            except RuntimeError as error:
                if "Timed out" in str(error) or "pair closure" in str(error):  # else only this peer's is closed
                    break


def is_lost_connection(error: BaseException | None) -> bool:
    """Whether a collective failed, which is most often caused by another rank's failure."""
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _GLOO_FAILURE.search(str(error))):
        return True
    return bool(error and error.__cause__ and is_lost_connection(error.__cause__))
