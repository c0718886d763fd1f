"""Turns spanledger on and off from code, and lists the libraries that it traces."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from ._adapters import agents as agent_rows
from ._adapters import frameworks, langchain, litellm, unseen
from ._adapters.stainless import patches as stainless
from ._adapters.stainless import sdks
from ._adapters.transports import (
    aiohttp,
    botocore,
    http_client,
    httpx,
    lm15,
    outgoing,
    requests,
    urllib,
    urllib3,
    websockets,
)
from ._config.loading import load
from ._config.settings import is_disabled
from ._core.alert import BudgetAlert
from ._core.budget import Budget
from ._operations import state
from ._patching import Patches
from ._process.install import install, uninstall
from ._web import starlette


class Library(NamedTuple):
    """A client, transport or framework whose tracing is turned on and off as a whole.

    The hooks that all libraries share are installed with the first one, and removed with the last.
    """

    name: str  # Its entry point is `spanledger_` followed by this name.
    patches: Sequence[Patches]
    sender: str | None = None  # The package whose requests the transports leave alone while this library is off.

    @property
    def is_traced(self) -> bool:
        return self.name in state.traced_libraries

    def enable(self) -> None:
        """Patch the library now if the app has imported it, or else as soon as the app does."""
        _install_shared_hooks()

        state.traced_libraries.add(self.name)
        if self.sender is not None:
            outgoing.untraced_packages.discard(self.sender)

        for patches in self.patches:
            patches.apply()

    def disable(self) -> None:
        """Remove the library's patches, and the shared hooks too if no other library is traced."""
        for patches in self.patches:
            patches.remove()

        state.traced_libraries.discard(self.name)
        if self.sender is not None:
            outgoing.untraced_packages.add(self.sender)

        if not state.traced_libraries:
            agent_rows.remove()
            starlette.remove()
            unseen.stop_watching()
            uninstall()


LIBRARIES = (
    Library("openai", [Patches(stainless.table(sdks.OPENAI))], sender="openai"),
    Library("anthropic", [Patches(stainless.table(sdks.ANTHROPIC))], sender="anthropic"),
    Library("langchain", langchain.PATCHES),
    Library("frameworks", frameworks.PATCHES),
    Library("groq", [Patches(stainless.table(sdks.GROQ))], sender="groq"),
    Library("litellm", [Patches(litellm.PATCHES)]),
    Library("httpx", [Patches(httpx.PATCHES)]),
    Library("aiohttp", [Patches(aiohttp.PATCHES)]),
    Library("requests", [Patches(requests.PATCHES)], sender="requests"),
    Library("http_client", [Patches(http_client.PATCHES), Patches(urllib.PATCHES), Patches(urllib3.PATCHES)]),
    Library("botocore", [Patches(botocore.PATCHES)], sender="aiobotocore"),
    Library("websockets", [Patches(websockets.PATCHES)]),
    Library("lm15", [Patches(lm15.PATCHES)]),
)
"""Everything that `instrument()` traces. Each also has a class in `instrumentors.py` and an entry point."""


def instrument(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    config: str | os.PathLike[str] | None = None,
    budgets: Sequence[Budget] | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    tools: Mapping[str, Mapping[str, float]] | None = None,
    routes: Mapping[str, str] | None = None,
    services: Sequence[str] | None = None,
    update_prices: bool | None = None,
    require_usage: bool | None = None,
    stream_usage: bool | None = None,
    normal_finish_reasons: Sequence[str] | None = None,
    final_tools: Sequence[str] | None = None,
    planned_rounds: int | None = None,
    agents: Sequence[Mapping[str, object]] | None = None,
    web: Mapping[str, object] | None = None,
    span_attributes: Sequence[str] | None = None,
    backend: Literal["langfuse", "logfire", "mlflow", "phoenix", "none"] | None = None,
    store_url: str | None = None,
    store_namespace: str | None = None,
    on_outage: Literal["ration", "refuse", "local"] | None = None,
    on_unpriced: Literal["refuse", "warn"] | None = None,
    max_wait: float | None = None,
    alert_webhook: str | None = None,
    on_budget: Callable[[BudgetAlert], object] | None = None,
) -> None:
    """Trace the model calls of every supported library, whether the app has imported it yet or not.

    A setting is taken from its argument, or else from the environment, or else from the `config` file. An argument
    that is `None` counts as not given. A later call changes only what it names, for turns that begin afterwards, so
    leaving out a budget or a provider never removes it. Child processes get the same arguments, except for the
    providers. A library that `OTEL_PYTHON_DISABLED_INSTRUMENTATIONS` names, such as `spanledger_openai`, is left alone.

    Args:
        tracer_provider: The provider of our spans. By default it is the global one, even if the app sets that later.
        meter_provider: The provider of our metrics, with the same default.
        config: The path of a TOML file of settings and budgets. No file is read unless this argument or
            `SPANLEDGER_CONFIG` names it.
        budgets: The budgets to enforce. Each replaces a budget of the same name, and the others stay.
        prices: Your own prices by model, such as `{"my-model": {"input_mtok": 2.5, "output_mtok": 10}}`, in dollars
            for a million tokens. They come before those of the price list.
        tools: What one run of a tool costs, by the tool's name, such as `{"search": {"cost_usd": 0.005}}`.
        routes: The wire format of each of a gateway's own routes, such as `{"llm.example.com/ask": "openai_chat"}`.
        services: The hosts of the app's own services and gateways, such as `["search.internal", "127.0.0.1:8001"]`.
            A request to one carries its turn, so that the service's calls are in that turn's totals and budgets.
        update_prices: Whether to download the price list every hour. The default is false.
        require_usage: Whether to raise `UsageMissing` when a finished call for text or embeddings reports no usage.
            The default is false.
        stream_usage: Whether to ask chat streams for their usage, which is otherwise estimated. The default is true.
        normal_finish_reasons: Further finish reasons that count as a completed call.
        final_tools: Further names of tools that finish a loop. A loop that ends by asking for one is completed.
        planned_rounds: How many rounds a hand-written loop may run before it takes its tools away to get an answer.
            One that has run more has given up, and is incomplete. The default is 1.
        agents: Functions of which each call is a turn, each as the table `[[agent]]` of the file, such as
            `{"run": "shop.agent:Agent.run", "completed": {"status": "done"}}`. Each replaces the table with the same
            `run`, and the others stay.
        web: The table `[web]` of the file, which puts our middleware on Starlette and FastAPI apps. With
            `{"headers": {"tenant.id": "x-tenant"}}` it takes a key from a header that your own gateway sets.
        span_attributes: Keys, such as `tenant.id`, to put on calls, charges and turns even though no budget is
            counted by them.
        backend: The back end whose own names for a cost, cached tokens and a model go on calls and charges beside
            ours. One whose SDK is part of the tracer provider is found without this, unless this is `"none"`.
        store_url: Where budgets are counted: the URL of a SQLite file or of a Redis, or `"memory"` to keep them in
            this process. The default is this machine's own store.
        store_namespace: A name, such as `"staging"`, that keeps deployments apart in one store.
        on_outage: What budgets do while the store is out. `"ration"`, the default, lets each process spend a
            twentieth of each stop limit. `"local"` lets each go on from its last known figures, and `"refuse"` has
            shared stop budgets refuse every call.
        on_unpriced: What a stop limit on cost does with a call that has no price: `"refuse"`, the default, or `"warn"`.
        max_wait: The seconds that a call waits for other calls' reservations to end, without moving up the line,
            before it is refused. The default is 60, and 0 never waits.
        alert_webhook: The URL to which each budget's warnings, exhaustions and refusals are posted as JSON. It is kept
            secret, so a child process's alerts are posted by this process.
        on_budget: A function that is called with each of those as a `types.BudgetAlert`, on a thread of ours. It may
            be a coroutine function. It also gets the alerts of child processes that have no such function.

    Raises:
        TypeError: If `tracer_provider` or `meter_provider` is not a provider of its kind. Nothing is changed.
        ValueError: If a setting is malformed, whether it is an argument, a variable or in the file. The message has
            a line for each mistake, and nothing is changed.

    Example:
        Give each tenant 20 dollars a day::

            import spanledger

            daily = spanledger.Budget(name="daily", per="tenant.id", window="day", cost_usd=20, action="stop")
            spanledger.instrument(budgets=[daily])
    """
    check_providers("instrument()", tracer_provider, meter_provider)

    runtime = state.existing()
    settings, problems = load(
        earlier=runtime.settings if runtime else None,
        config=config,
        budgets=budgets,
        prices=prices,
        tools=tools,
        routes=routes,
        services=services,
        update_prices=update_prices,
        require_usage=require_usage,
        stream_usage=stream_usage,
        normal_finish_reasons=normal_finish_reasons,
        final_tools=final_tools,
        planned_rounds=planned_rounds,
        agents=agents,
        web=web,
        span_attributes=span_attributes,
        backend=backend,
        store_url=store_url,
        store_namespace=store_namespace,
        on_outage=on_outage,
        on_unpriced=on_unpriced,
        max_wait=max_wait,
        alert_webhook=alert_webhook,
        on_budget=on_budget,
    )
    if problems:
        raise ValueError("\n".join(problems))

    state.configure(settings, tracer_provider, meter_provider)
    enable()


def uninstrument() -> None:
    """Stop tracing new calls, end the inferred turns that are open, and forget the settings.

    Work in flight still ends as usual. If nothing is traced, this does nothing.
    """
    for library in LIBRARIES:
        if library.is_traced:
            library.disable()


def enable() -> None:
    """Trace every library that the environment does not turn off, with the settings that are in force."""
    for library in LIBRARIES:
        if not library.is_traced and not is_disabled(library.name):
            library.enable()

    # If every library was traced already, the shared hooks have yet to see the new settings.
    if state.traced_libraries:
        _install_shared_hooks()


def _install_shared_hooks() -> None:
    """Install what does not depend on which libraries are traced, for the settings that are in force."""
    install()
    if not is_disabled("unseen"):
        unseen.watch()
    agent_rows.apply(state.current().settings.agents, state.family)
    starlette.apply(state.current().settings)


def check_providers(caller: str, tracer_provider: object, meter_provider: object) -> None:
    """Raise a `TypeError` that names `caller` if a provider is given and is not one of its kind."""
    _check_provider(caller, "tracer_provider", tracer_provider, kind="TracerProvider", method="get_tracer")
    _check_provider(caller, "meter_provider", meter_provider, kind="MeterProvider", method="get_meter")


def _check_provider(caller: str, argument: str, provider: object, *, kind: str, method: str) -> None:
    if provider is None:
        return

    if isinstance(provider, type):
        raise TypeError(f"{caller}: {argument} must be an instance of {kind}, not the class {provider.__name__}")

    # A vendor's provider need not inherit from OpenTelemetry's class, so we ask only for the method that we call.
    if not callable(getattr(provider, method, None)):
        raise TypeError(f"{caller}: {argument} must be a {kind}, not {type(provider).__name__}")
