"""Calls that run on at the provider. One stays open until a poll shows its end, however often it is polled."""

import time

from .._budgets import claims
from .._core.outcome import COMPLETED, cancelled
from .._support import LOCK, deferred, drop
from . import state
from .model_call import ModelCall

MAX_QUEUED = 4096
UNPOLLED_S = 3600

_UNSEEN = cancelled("response_not_collected")
_queued: dict[str, tuple[ModelCall, float]] = {}  # by response id, with when each was last polled


def keep(response_id: str, call: ModelCall) -> None:
    with LOCK:
        _queued.pop(response_id, None)
        _queued[response_id] = call, time.monotonic()
        call.on_end_callbacks[response_id] = lambda ending: _forget(response_id)
        evicted = _queued.pop(next(iter(_queued))) if len(_queued) > MAX_QUEUED else None
    deferred.start()
    if evicted:
        drop("background_responses")
        evicted[0].end(ending=_UNSEEN)


def find(response_id: str) -> ModelCall | None:
    return _queued.get(response_id, (None,))[0]


def end_unpolled() -> None:
    since = time.monotonic() - UNPOLLED_S
    with LOCK:
        stale = [_queued.pop(id_)[0] for id_, (_, polled_at) in list(_queued.items()) if polled_at <= since]
        waiting = list(_queued)
    for call in stale:
        call.end(ending=_UNSEEN)
    # What another process has polled to its end must not keep its reservation here.
    for response_id in claims.charged(state.current().store, waiting) if waiting else ():
        if collected := find(response_id):
            collected.end(ending=COMPLETED)


def after_fork() -> None:
    _queued.clear()


def _forget(response_id: str) -> None:
    with LOCK:
        _queued.pop(response_id, None)
