"""Records that the app has reached a model host by a way that we do not read, so that calls may be missing."""

import time

from .._otel.spans import copy_unseen
from .._support import LOCK, warn_once
from . import state
from .listeners import LISTENERS
from .operation import Position

MAX_HOSTS = 32  # So many are named by one total, which is not exact whichever they are.
_NS_PER_MINUTE = 60 * 10**9

# The minute of each host's latest span outside any open work. Such spans repeat, so that the report of any period has
# one. The table is emptied when it is full.
_minute_by_host: dict[str, int] = {}


def record_unseen(host: str, position: Position, *, quietly: bool) -> None:
    """Withdraw `exact` from the totals around `position`, and leave a span that does the same for reports.

    `quietly` is for a library that the user has turned off, and so wants to hear nothing of. There is then no warning,
    and the span goes only to the files of `spanledger run`.
    """
    for listener in LISTENERS:
        listener.on_unseen(host)

    if not _note_host(host, position):
        return

    if quietly:
        if state.span_sink is not None:
            copy_unseen(host, position.context, state.span_sink)
        return

    parent = position.parent
    runtime = parent.runtime if parent else state.current()
    runtime.spans.unseen(host, position.context, parent.writer if parent else None, state.span_sink)
    state.has_traced = True
    warn_once(
        ("unseen", host),
        "%s was reached by a way that we do not read. Any calls made that way are not counted, no budget stops them, "
        "and the totals are not exact.",
        host,
    )


def forget_hosts() -> None:
    """Forget which hosts have had a span, so that the next request to each gets one."""
    _minute_by_host.clear()


def _note_host(host: str, position: Position) -> bool:
    """Add the host to the totals of the open work around `position`, and return whether that is news."""
    with LOCK:
        nodes = [node for node in position.ancestors if node.open]
        if not nodes:
            return _is_first_this_minute(host)

        is_news = False
        for node in nodes:
            hosts = node.totals.unseen_hosts
            if host not in hosts and len(hosts) < MAX_HOSTS:
                node.totals.add_unseen_hosts([host])
                node.changed()
                is_news = True
        return is_news


def _is_first_this_minute(host: str) -> bool:
    minute = time.time_ns() // _NS_PER_MINUTE
    if _minute_by_host.get(host) == minute:
        return False

    if len(_minute_by_host) >= MAX_HOSTS:
        _minute_by_host.clear()
    _minute_by_host[host] = minute
    return True
