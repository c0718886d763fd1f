"""`spanledger check`: validates the settings, and shows what is in force. It contacts nothing."""

import argparse
import os
import time
from collections.abc import Iterator
from decimal import Decimal

from .._budgets.shared import MEMORY
from .._config.family import Family
from .._config.loading import load
from .._config.settings import CONFIG, Settings, is_disabled
from .._config.values import hide_password
from .._core import price_list
from .._core.budget import DIMENSIONS, SCOPES_WITHOUT_KEY, Budget
from .._core.facts import Endpoint
from .._core.variants import patterns
from .._launch import otlp_env
from .._process.sdk import SDK_PATCHES
from .._report.layout import Page, Terminal
from .._support import contained
from .._support.targets import describe_loss, find_gone
from ..instrumentors import INSTRUMENTORS
from . import coverage

_ON_MISSING_KEY = {"share": "shares one total", "refuse": "is refused", "skip": "is not counted"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file of settings (default: {CONFIG})")


def main(args: argparse.Namespace) -> int:
    settings, problems = load(config=args.config)
    found, export_problems = otlp_env.read(os.environ)
    problems += export_problems
    sections = {
        "Budgets": [_budget(budget) for budget in settings.budgets] or ["none"],
        "Own prices, in dollars for a million tokens": list(_prices(settings)) or ["none"],
        "Tools, in dollars for a run": [f"{name}: {_plain(cost)}" for name, cost in settings.tool_costs.items()],
        "Routes, in dollars for a request": [f"{name}: {_plain(cost)}" for name, cost in settings.route_costs.items()],
        "Price list": [price_list.describe() + ", updated every hour" * settings.update_prices],
        "Gateways' routes": [f"{pattern}: {wire_format}" for pattern, wire_format in settings.routes],
        "Store": list(_store(settings)),
        "Options": list(_options(settings, args.config)),
        "Clients": [*coverage.of_installed_libraries(), *_losses()],
        "Export under `spanledger run`": list(_export(found)),
    }
    page, errors = Page(Terminal()), Page(Terminal(stderr=True))
    for title, lines in filter(lambda section: section[1], sections.items()):
        page.say_unbroken(title, "bold")
        for line in lines:
            page.say_unbroken(f"  {line}")
    errors.complain([*settings.warnings, *_cache_warnings(settings)], "yellow")
    if not problems:
        page.say_unbroken("The settings are valid.", "green")
    errors.complain(problems, "red")
    return 2 if problems else 0


def _plain(number: float | Decimal) -> str:
    return f"{Decimal(str(number)).normalize():f}"


def _budget(budget: Budget) -> str:
    limits = ", ".join(f"{name}={_plain(most)}" for name in DIMENSIONS if (most := getattr(budget, name)) is not None)
    scope = "for all calls" if budget.per == "all" else f"per {budget.per}"
    window = f", each {budget.window} (UTC)" if budget.window else ""
    kept = f", keeps back {budget.keep_back * 100:g}%" if budget.keep_back else ""
    conditions = (f"{key} is {' or '.join(patterns(budget, key))}" for key in budget.when or ())
    when = f", when {' and '.join(conditions)}" if budget.when else ""
    missing = "" if budget.per in SCOPES_WITHOUT_KEY else f"; work with no key {_ON_MISSING_KEY[budget.on_missing_key]}"
    action = f"{budget.action}s, warns at {budget.warn_at * 100:g}%"
    return f"{budget.name}: {limits} {scope}{window}{when}; {action}{kept}{missing}"


def _prices(settings: Settings) -> Iterator[str]:
    for model, rates in settings.prices.items():
        yield f"{model}: " + ", ".join(f"{name}={_plain(rate)}" for name, rate in rates.items())


def _cache_warnings(settings: Settings) -> Iterator[str]:
    """Only some providers bill for writing to the cache, so that is left out unless the list has such a rate."""
    for model, rates in settings.prices.items():
        if rates.get("input_mtok"):
            listing = price_list.find(Endpoint("openai"), [model], None, price_list.Served(), time.time())
            billed = ["cache_read_mtok", *{"cache_write_mtok"}.intersection(listing.rates if listing else ())]
            if missing := " and no ".join(name for name in billed if name not in rates):
                yield (
                    f"the price of {model!r} has no {missing}, so those tokens cost the full input_mtok. "
                    "If its provider bills cached tokens at another rate, give that too."
                )


def _store(settings: Settings) -> Iterator[str]:
    if settings.store_url == MEMORY:
        yield "in each process, so processes do not share budgets"
        return
    if settings.store_url is None:
        file = Family.find().default_file(settings)
        yield f"budgets with a window: {file.path} (on_outage={settings.on_outage})"
        yield f"That is the default file for the {file.app}. It serves one machine: for several, name a Redis."
        yield "budgets with no window: shared by a process and those that it starts, until they end"
    else:
        yield f"{hide_password(settings.store_url)} (on_outage={settings.on_outage})"
    if settings.store_namespace:
        yield f"namespace: {settings.store_namespace}"


def _options(settings: Settings, config: str | None) -> Iterator[str]:
    yield f"file: {config or os.environ.get(CONFIG, '').strip() or 'none'}"
    yield f"require_usage: {str(settings.require_usage).lower()}"
    yield f"on_unpriced: {settings.on_unpriced}"
    yield f"max_wait: {_plain(settings.max_wait)} s"
    yield f"stream_usage: {str(settings.stream_usage).lower()}"
    yield f"normal_finish_reasons: {', '.join(settings.normal_finish_reasons) or 'the known ones'}"
    yield f"span_attributes: {', '.join(settings.span_attributes) or 'none'}"
    captured = settings.content != "no_content"
    yield f"prompts and replies: {f'exported ({settings.content})' if captured else 'not exported'}"


def _losses() -> Iterator[str]:
    """What cannot be traced, because an installed release lacks something that we patch."""
    of_clients = [patches for kind in INSTRUMENTORS if not is_disabled(kind.library) for patches in kind.patches]
    for patches in (*of_clients, SDK_PATCHES):
        for module, targets in patches.targets.items():
            with contained("look for what we patch"):
                yield from filter(None, [describe_loss(module, find_gone(module, targets))])


def _export(found: dict[str, otlp_env.Destination]) -> Iterator[str]:
    if otlp_env.sdk_disabled(os.environ):
        yield "nothing, as OTEL_SDK_DISABLED is true"
        return
    for signal in otlp_env.SIGNALS:
        if signal not in found:
            yield f"{signal}: not sent" + "; only the receipt and --out have them" * (signal == "traces")
            continue
        # Any part of a query or a header could be a key, so neither is shown.
        address, query, _ = hide_password(found[signal].endpoint).partition("?")
        headers = otlp_env.setting(os.environ, signal, "HEADERS")
        how = found[signal].protocol + (f", with the headers in {headers}" if headers else "")
        yield f"{signal}: {address}{query and '?***'} ({how})"
    if sampler := os.environ.get("OTEL_TRACES_SAMPLER"):
        yield f"sampler: {sampler} {os.environ.get('OTEL_TRACES_SAMPLER_ARG', '')}"
