"""Defines the settings, and the environment variables that set them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from .._core.agents import AgentRow
from .._core.alert import BudgetAlert
from .._core.budget import Budget
from .web import WebSettings

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
CONFIG = "SPANLEDGER_CONFIG"
STORE_URL = "SPANLEDGER_STORE_URL"
ALERT_WEBHOOK = "SPANLEDGER_ALERT_WEBHOOK"
SERVICE_NAME = "OTEL_SERVICE_NAME"
DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"

BACKENDS = ("langfuse", "logfire", "mlflow", "phoenix", "none")

# This maps each environment variable to the name of its setting.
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
    ALERT_WEBHOOK: "alert_webhook",
    "SPANLEDGER_PRICES": "prices",
    "SPANLEDGER_NORMAL_FINISH_REASONS": "normal_finish_reasons",
    "SPANLEDGER_FINAL_TOOLS": "final_tools",
    "SPANLEDGER_PLANNED_ROUNDS": "planned_rounds",
    "SPANLEDGER_SPAN_ATTRIBUTES": "span_attributes",
    "SPANLEDGER_ROUTES": "routes",
    "SPANLEDGER_SERVICES": "services",
    "SPANLEDGER_UPDATE_PRICES": "update_prices",
    "SPANLEDGER_BACKEND": "backend",
    CONTENT: "content",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that a user can set, after it has been checked."""

    budgets: tuple[Budget, ...] = ()
    prices: Mapping[str, Mapping[str, Decimal]] = field(default_factory=dict)
    """The user's own rates, by a model's name or pattern."""
    require_usage: bool = False
    stream_usage: bool = True
    store_url: str | None = field(default=None, repr=False)
    store_namespace: str | None = None
    on_outage: str = "ration"
    on_unpriced: str = "refuse"
    max_wait: float = 60  # in seconds
    alert_webhook: str | None = field(default=None, repr=False)
    """The URL to which alerts are posted, which is a secret. It is `WITHHELD` if only a parent process has it."""
    on_budget: Callable[[BudgetAlert], object] | str | None = field(default=None, repr=False)
    """The app's function for alerts. It is `WITHHELD` if only a parent process has it."""
    route_costs: Mapping[str, Decimal] = field(default_factory=dict)
    """The dollars for one unmetered request, by its route."""
    content: str = "no_content"
    normal_finish_reasons: tuple[str, ...] = ()
    final_tools: tuple[str, ...] = ()
    """The names of the tools that finish a loop, beside the built-in ones."""
    planned_rounds: int = 1
    """How many rounds a loop may run before it takes its tools away, without being taken to have given up."""
    agents: tuple[AgentRow, ...] = ()
    """The functions of which each call is a turn."""
    web: WebSettings | None = None
    """How our middleware is put on web apps. If it is None, only the app itself adds the middleware."""
    span_attributes: tuple[str, ...] = ()
    """The keys that go on model calls and charges, although no budget is counted per them."""
    update_prices: bool = False
    backend: str | None = None
    """One of `BACKENDS`, whose own names go on model calls and charges beside ours."""
    tool_costs: Mapping[str, Decimal] = field(default_factory=dict)
    """The dollars for one run of a tool, by the tool's name."""
    routes: tuple[tuple[str, str], ...] = ()
    """Pairs of a pattern for a host and path, and the format spoken there. The first match wins."""
    services: tuple[str, ...] = ()
    """Patterns for the hosts of the app's own services and gateways. Only requests to these carry a turn."""
    warnings: tuple[str, ...] = ()
    """A message for each setting that is not malformed, but does not do what it seems to."""
    budget_problems: tuple[str, ...] = ()
    """A message for each malformed setting without which a limit might not hold."""

    # The remaining fields say where the settings came from, so that a later `instrument()` can build on them.
    file: str | None = field(default=None, compare=False)
    """The absolute path of the latest settings file."""
    default_action: Any = field(default="alert", compare=False)
    """The action of the budget named `default`, whose limits may be given later."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Our environment variables as they were read, with their paths made absolute."""
    arguments: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the settings that were given as arguments."""
    calls: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The arguments of each `instrument()` as JSON, which child processes get."""
    app: str | None = field(default=None, compare=False)
    """Identifies the app whose default file to use. If it is None, the working folder identifies the app."""


def is_disabled(library: str) -> bool:
    """Return whether OpenTelemetry's standard variable turns off our instrumentor of `library`."""
    disabled = os.environ.get(DISABLED, "").lower().replace(" ", "").split(",")
    return f"spanledger_{library}" in disabled
