"""Works out what a model call is charged: the provider's figures, an estimate, or nothing."""

from .._budgets import claims
from .._budgets.store import Store
from .._core import metering
from .._core.facts import ESTIMATED_OPERATIONS, Reply, Request
from .._core.ledger import Charge, Entry, Source
from .._core.metering import Meter
from .._core.outcome import Ending
from .._core.placeholders import has_true_usage
from .._support import warn_once
from .progress import CACHED, Progress


def charges_for(
    request: Request, reply: Reply, ending: Ending, progress: Progress, meter: Meter
) -> tuple[Source, list[Charge]]:
    """Return where a call's figures come from, and its priced usage."""
    if progress.state is CACHED:
        return "cache", []
    if has_true_usage(request.operation, reply):
        return "provider", meter.reported(reply)
    if not progress.may_be_billed(reply, ending):
        return "none", []
    if request.operation in ESTIMATED_OPERATIONS:
        return "estimated", meter.estimated(reply)
    if reply.audio_seconds:
        return "estimated", meter.estimated_from_audio(reply)
    return "unmetered", meter.unmetered(reply)


def lacks_usage(request: Request, reply: Reply, progress: Progress) -> bool:
    """Return whether a reply should have reported its usage, and did not."""
    if request.operation not in ESTIMATED_OPERATIONS or progress.state is CACHED:
        return False
    return not has_true_usage(request.operation, reply) and not reply.error


def charged_once(entry: Entry, store: Store) -> Entry:
    """Claim usage that a later poll could show again, here or in another process.

    Returns the entry as it is if this is the first claim, and with no charges if it is not.
    """
    if not (entry.response_id and entry.charges):
        return entry

    part = claims.USAGE if entry.source == "provider" else claims.ESTIMATE
    claim = claims.claim(store, entry.response_id, part, metering.spent(entry))
    if claim.due:
        return entry
    return entry._replace(source="none", charges=[])


def warn_of_unmetered(request: Request) -> None:
    """Warn, once for each route, that its requests have neither usage nor a price."""
    route = f"{request.endpoint.host or ''}{request.route}"
    message = "%s can be billed, but its usage could not be read. It is unmetered, so totals are not exact."
    warn_once(("unmetered", route), message, route)
