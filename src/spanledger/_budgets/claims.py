"""Decides who charges usage that can be seen more than once, as a background response's or a batch's is."""

import json
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from .._core.budget import NOTHING, Amounts
from .._support.event_loops import current_task
from .store import ON_A_LOOP_S, STORE_TIMEOUT_S, USING_STORE, Store

# What can be charged under one id, each once: the usage itself, the estimate of a sender that gave up waiting for it,
# and the flag of a reader that could not make it out.
USAGE, ESTIMATE, FLAG = "usage", "estimate", "flag"


class Claim(NamedTuple):
    """Whether the caller is the one to charge."""

    due: bool
    paid: Amounts = NOTHING  # an estimate that shared budgets already hold for it


def claim(store: Store, id_: str, part: str, amounts: Amounts = NOTHING) -> Claim:
    """If the store gives no answer, the charge is due: too much is safer than too little."""
    with USING_STORE:
        mine = json.dumps([uuid.uuid4().hex, *amounts.metered()])
        known = store.claim(id_, part, mine, patience_s())
        if part != USAGE:
            return Claim(known[part] == mine and USAGE not in known)
        return Claim(known[part] == mine, Amounts(*json.loads(known[ESTIMATE])[1:]) if ESTIMATE in known else NOTHING)
    return Claim(True)


def patience_s() -> float:
    """Return how long the caller may be held up for an answer that it cannot do without."""
    return ON_A_LOOP_S if current_task() else STORE_TIMEOUT_S


def charged(store: Store, ids: Sequence[str]) -> Sequence[str]:
    """Those whose usage some process has charged."""
    with USING_STORE:
        return store.claimed(ids, USAGE)
    return ()
