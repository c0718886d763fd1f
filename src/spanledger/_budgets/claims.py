"""Decides who charges usage that can be seen more than once, such as a background response's or a batch's.

Any process may poll such a response, any number of times. Before it charges anything, it claims that part of the
response's id in the store. Only the first claim of each part succeeds.
"""

import json
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from .._core.budget import NOTHING, Amounts
from .._support.event_loops import current_task
from .store import STORE_TIMEOUT_S, USING_STORE, Store

# These are the parts that can be claimed under one id.
USAGE = "usage"
"""The usage that the provider reported."""
ESTIMATE = "estimate"
"""The estimate of a sender that gave up waiting for the usage."""
FLAG = "flag"
"""The right to record, from a poll, a response whose final usage could not be read."""

EVENT_LOOP_TIMEOUT_S = 0.25
"""How long an event loop may be blocked for an answer that is needed at once, and seldom."""


class Claim(NamedTuple):
    """The outcome of claiming a part."""

    due: bool  # whether the caller is the one to charge it
    paid: Amounts = NOTHING  # an estimate of the usage that shared budgets have already been charged


def claim(store: Store, id_: str, part: str, amounts: Amounts = NOTHING) -> Claim:
    """Claim the right to charge one part of an id. `amounts` is what the caller would charge for it.

    If the store gives no answer, the charge is due, because counting too much is safer than counting too little.
    """
    with USING_STORE:
        token = uuid.uuid4().hex
        own_value = json.dumps([token, *amounts.metered()])
        parts = store.claim(id_, part, own_value, patience_s())
        is_first = parts[part] == own_value

        if part != USAGE:
            return Claim(due=is_first and USAGE not in parts)
        if ESTIMATE not in parts:
            return Claim(due=is_first)
        _, *estimate = json.loads(parts[ESTIMATE])
        return Claim(due=is_first, paid=Amounts(*estimate))
    return Claim(due=True)


def patience_s() -> float:
    """Return how long the caller may be blocked for an answer that it cannot do without."""
    return EVENT_LOOP_TIMEOUT_S if current_task() else STORE_TIMEOUT_S


def charged(store: Store, ids: Sequence[str]) -> Sequence[str]:
    """Return those of the ids whose usage some process has charged."""
    with USING_STORE:
        return store.claimed(ids, USAGE)
    return ()
