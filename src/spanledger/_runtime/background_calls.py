"""Background responses. One stays a single open call until a poll shows its end, however often it is polled."""

from __future__ import annotations

import time
from typing import NamedTuple

from .._core.outcome import cancelled
from .._support import deferred
from .._support.faults import drop
from .._support.lock import LOCK
from . import lifecycle
from .handles import CallHandle

MAX_QUEUED = 4096
UNPOLLED_S = 3600

_UNSEEN = cancelled("response_not_collected")


class _Queued(NamedTuple):
    layer: CallHandle
    seen_at: float


_queued: dict[str, _Queued] = {}


def keep(response_id: str, layer: CallHandle) -> None:
    with LOCK:
        _queued.pop(response_id, None)
        _queued[response_id] = _Queued(layer, time.monotonic())
        evicted = _queued.pop(next(iter(_queued))) if len(_queued) > MAX_QUEUED else None
    deferred.start()
    if evicted:
        drop("background_responses")
        evicted.layer.end(None, _UNSEEN)


def find(response_id: str) -> CallHandle | None:
    queued = _queued.get(response_id)
    return queued and queued.layer


def forget(response_id: str | None) -> None:
    with LOCK:
        _queued.pop(response_id or "", None)


def end_unpolled() -> None:
    since = time.monotonic() - UNPOLLED_S
    with LOCK:
        stale = [_queued.pop(id_) for id_, queued in list(_queued.items()) if queued.seen_at <= since]
    for queued in stale:
        queued.layer.end(None, _UNSEEN)


deferred.chores.append(end_unpolled)
lifecycle.fork_hooks.append(_queued.clear)
