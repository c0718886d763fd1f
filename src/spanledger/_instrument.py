"""Turns spanledger on and off from code."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from ._config.loading import load
from ._config.settings import is_disabled
from ._core.budget import Budget
from ._operations import state
from ._process.install import install
from .instrumentors import INSTRUMENTORS


def instrument(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    config: str | os.PathLike[str] | None = None,
    budgets: Sequence[Budget] | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    tools: Mapping[str, Mapping[str, float]] | None = None,
    routes: Mapping[str, str] | None = None,
    update_prices: bool | None = None,
    require_usage: bool | None = None,
    stream_usage: bool | None = None,
    normal_finish_reasons: Sequence[str] | None = None,
    span_attributes: Sequence[str] | None = None,
    store_url: str | None = None,
    store_namespace: str | None = None,
    on_outage: Literal["ration", "refuse", "local"] | None = None,
    on_unpriced: Literal["refuse", "warn"] | None = None,
    max_wait: float | None = None,
) -> None:
    """Trace the model calls of every supported library, whether the app has imported it yet or not.

    Arguments come before the environment, and that before the `config` file. A later call changes only what it
    names, for turns that begin afterwards. A malformed setting raises `ValueError`, and nothing is changed.
    """
    runtime = state.existing()
    settings, problems = load(
        earlier=runtime.settings if runtime else None,
        config=config,
        budgets=budgets,
        prices=prices,
        tools=tools,
        routes=routes,
        update_prices=update_prices,
        require_usage=require_usage,
        stream_usage=stream_usage,
        normal_finish_reasons=normal_finish_reasons,
        span_attributes=span_attributes,
        store_url=store_url,
        store_namespace=store_namespace,
        on_outage=on_outage,
        on_unpriced=on_unpriced,
        max_wait=max_wait,
    )
    if problems:
        raise ValueError("\n".join(problems))
    state.configure(settings, tracer_provider, meter_provider)
    enable()


def enable() -> None:
    """With the settings that are in force."""
    for kind in INSTRUMENTORS:
        if not kind().is_instrumented_by_opentelemetry and not is_disabled(kind.library):
            kind().instrument()
    if state.traced_libraries:
        install()


def uninstrument() -> None:
    """Stop tracing new calls, and end the inferred turns that are open. Work in flight still ends as usual."""
    for kind in INSTRUMENTORS:
        if kind().is_instrumented_by_opentelemetry:
            kind().uninstrument()
