"""Tenants' turns, and what each tenant has been charged."""

from collections import Counter

import spanledger

DAILY = spanledger.Budget(name="daily", per="tenant.id", model_calls=1000, action="stop")
WAIT_S = 30  # Only a hang reaches it.


def turn_of(tenant, **options):
    return spanledger.turn(tenant, attributes={"tenant.id": tenant}, **options)


def at_most(calls):
    return spanledger.Budget(model_calls=calls, action="stop")


def where():
    """The name of the turn that the caller is in."""
    turn = spanledger.current_turn()
    return turn and turn.report.name


def charged(traces):
    """How many model calls each tenant has paid for. Those that nobody has are under `None`."""
    paid = [call for call in traces.of("model_call") if call.get("usage.source") == "provider"]
    return dict(Counter(call.get("tenant.id") for call in paid))
