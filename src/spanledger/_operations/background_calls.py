"""Calls that go on running at the provider. Each stays open until a poll shows its end, however often it is polled."""

import time
from typing import NamedTuple

from .._budgets import claims
from .._core.outcome import COMPLETED, cancelled
from .._support import LOCK, count_dropped, deferred
from . import state
from .model_call import ModelCall

MAX_QUEUED = 4096
UNPOLLED_S = 3600

_NOT_COLLECTED = cancelled("response_not_collected")


class _Queued(NamedTuple):
    """A call that the provider has queued."""

    call: ModelCall
    polled_at: float


_queued: dict[str, _Queued] = {}  # by response id, with the one that was polled longest ago first


def keep(response_id: str, call: ModelCall) -> None:
    """Keep a call open under its response id, or record that it has been polled again."""
    evicted = None
    with LOCK:
        _queued.pop(response_id, None)
        _queued[response_id] = _Queued(call, polled_at=time.monotonic())
        call.on_end_callbacks[response_id] = lambda ending: _forget(response_id)
        if len(_queued) > MAX_QUEUED:
            oldest = next(iter(_queued))
            evicted = _queued.pop(oldest)

    deferred.start()
    if evicted:
        count_dropped("background_responses")
        evicted.call.end(ending=_NOT_COLLECTED)


def find(response_id: str) -> ModelCall | None:
    """Return the open call that sent this response, or None."""
    queued = _queued.get(response_id)
    return queued.call if queued else None


def end_unpolled() -> None:
    """End the calls that nobody has polled for long, and those that another process has collected."""
    cutoff = time.monotonic() - UNPOLLED_S
    stale = []
    with LOCK:
        for response_id, queued in list(_queued.items()):
            if queued.polled_at <= cutoff:
                del _queued[response_id]
                stale.append(queued.call)
        still_queued = list(_queued)

    for call in stale:
        call.end(ending=_NOT_COLLECTED)
    if not still_queued:
        return

    # A call that another process has polled to its end must not keep its reservation here.
    for response_id in claims.charged(state.current().store, still_queued):
        collected = find(response_id)
        if collected:
            collected.end(ending=COMPLETED)


def after_fork() -> None:
    """Forget the parent process's calls."""
    _queued.clear()


def _forget(response_id: str) -> None:
    with LOCK:
        _queued.pop(response_id, None)
