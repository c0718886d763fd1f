"""What a user can set, and the environment variables that set it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from .._core.budget import Budget

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
CONFIG = "SPANLEDGER_CONFIG"
STORE_URL = "SPANLEDGER_STORE_URL"
SERVICE_NAME = "OTEL_SERVICE_NAME"
DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
VARIABLES = {
    "SPANLEDGER_BUDGET": "budget",
    "SPANLEDGER_ON_EXHAUSTED": "on_exhausted",
    "SPANLEDGER_REQUIRE_USAGE": "require_usage",
    "SPANLEDGER_STREAM_USAGE": "stream_usage",
    STORE_URL: "store_url",
    "SPANLEDGER_STORE_NAMESPACE": "store_namespace",
    "SPANLEDGER_ON_OUTAGE": "on_outage",
    "SPANLEDGER_ON_UNPRICED": "on_unpriced",
    "SPANLEDGER_MAX_WAIT": "max_wait",
    "SPANLEDGER_PRICES": "prices",
    "SPANLEDGER_NORMAL_FINISH_REASONS": "normal_finish_reasons",
    "SPANLEDGER_SPAN_ATTRIBUTES": "span_attributes",
    "SPANLEDGER_ROUTES": "routes",
    "SPANLEDGER_UPDATE_PRICES": "update_prices",
    CONTENT: "content",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a user can set, after it has been checked."""

    budgets: tuple[Budget, ...] = ()
    prices: Mapping[str, Mapping[str, Decimal]] = field(default_factory=dict)
    require_usage: bool = False
    stream_usage: bool = True
    store_url: str | None = field(default=None, repr=False)
    store_namespace: str | None = None
    on_outage: str = "ration"
    on_unpriced: str = "refuse"
    max_wait: float = 60  # in seconds
    route_costs: Mapping[str, Decimal] = field(default_factory=dict)  # of one unmetered request, by its route
    content: str = "no_content"
    normal_finish_reasons: tuple[str, ...] = ()
    span_attributes: tuple[str, ...] = ()  # keys that go on the spans that bill, with no budget on them
    update_prices: bool = False
    tool_costs: Mapping[str, Decimal] = field(default_factory=dict)  # by the tool's name
    routes: tuple[tuple[str, str], ...] = ()  # each a pattern of host and path, and its format. The first match wins.
    warnings: tuple[str, ...] = ()  # of settings that are not malformed, but do not do what they seem to
    budget_problems: tuple[str, ...] = ()  # of malformed settings without which a limit might not hold

    # Where they came from, which a later `instrument()` builds on.
    file: str | None = field(default=None, compare=False)  # the absolute path of the latest settings file
    default_action: Any = field(default="alert", compare=False)  # of the budget `default`, which may be given later
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)  # with absolute paths
    arguments: frozenset[str] = field(default=frozenset(), compare=False)  # their names
    calls: tuple[str, ...] = field(default=(), repr=False, compare=False)  # the arguments, as children get them
    app: str | None = field(default=None, compare=False)  # whose default file to use, if not the working folder's


def is_disabled(library: str) -> bool:
    """Whether OpenTelemetry's standard variable turns our instrumentor of `library` off."""
    disabled = os.environ.get(DISABLED, "").lower().replace(" ", "").split(",")
    return f"spanledger_{library}" in disabled
