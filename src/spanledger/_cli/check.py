"""`spanledger check` validates the settings and shows what is in force. It makes no network request."""

import argparse
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from decimal import Decimal

from .._budgets.shared import MEMORY
from .._config.family import Family
from .._config.loading import load
from .._config.settings import CONFIG, Settings, is_disabled
from .._config.values import hide_password
from .._core import price_list, windows
from .._core.agents import AgentRow
from .._core.budget import LIMITS, SCOPES_WITHOUT_KEY, Budget, warning_shares
from .._core.facts import Endpoint
from .._core.variants import patterns
from .._instrument import LIBRARIES
from .._launch import otlp_env
from .._patching import Patches
from .._process.sdk import SDK_PATCHES
from .._report.layout import ConsolePrinter, Terminal
from .._support import contained
from .._support.targets import describe_loss, find_gone
from . import agent_sources, coverage, exit_codes

_ON_MISSING_KEY = {"share": "shares one total", "refuse": "is refused", "skip": "is not counted"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file of settings (default: {CONFIG})")


def main(args: argparse.Namespace) -> int:
    """Print the settings that are in force and what is wrong with them, and return the exit code."""
    settings, problems = load(config=args.config)
    destinations, export_problems = otlp_env.read(os.environ)
    problems += export_problems

    sections = {
        "Budgets": [_describe_budget(budget) for budget in settings.budgets] or ["none"],
        "Own prices, in dollars for a million tokens": list(_describe_own_prices(settings)) or ["none"],
        "Tools, in dollars for a run": _describe_costs(settings.tool_costs),
        "Routes, in dollars for a request": _describe_costs(settings.route_costs),
        "Price list": [_describe_price_list(settings)],
        "Gateways' routes": [f"{pattern}: {wire_format}" for pattern, wire_format in settings.routes],
        "Agents": [_describe_agent(row) for row in settings.agents],
        "Store": list(_describe_store(settings)),
        "Alerts": [_describe_alerts(settings)],
        "Web apps": list(_describe_web(settings)),
        "Services to which a request carries its turn": list(settings.services),
        "Options": list(_describe_options(settings, args.config)),
        "Clients": [*coverage.describe_installed_libraries(), *describe_missing_targets()],
        "Export under `spanledger run`": list(_describe_export(destinations)),
    }

    printer = ConsolePrinter(Terminal())
    for title, lines in sections.items():
        if lines:
            printer.say_unbroken(title, "bold")
        for line in lines:
            printer.say_unbroken(f"  {line}")

    errors = ConsolePrinter(Terminal(stderr=True))
    errors.complain([*settings.warnings, *_cache_price_warnings(settings)], "yellow")
    if problems:
        errors.complain(problems, "red")
        return exit_codes.BAD_INPUT

    printer.say_unbroken("The settings are valid.", "green")
    return 0


def _format_number(number: float | Decimal) -> str:
    """Format a number with no exponent and no trailing zeros."""
    return f"{Decimal(str(number)).normalize():f}"


def _describe_budget(budget: Budget) -> str:
    limits = []
    for dimension in LIMITS:
        limit = getattr(budget, dimension)
        if limit is not None:
            limits.append(f"{dimension}={_format_number(limit)}")

    scope = "for all calls" if budget.per == "all" else f"per {budget.per}"
    text = f"{budget.name}: {', '.join(limits)} {scope}"
    if budget.window:
        text += f", {windows.describe(budget.window, budget.starts_on)} ({budget.timezone or 'UTC'})"
    if budget.tool_repeats is not None and budget.per != "turn":
        text += ", with repeats counted in each turn"
    if budget.when:
        conditions = [f"{key} is {' or '.join(patterns(budget, key))}" for key in budget.when]
        text += f", when {' and '.join(conditions)}"

    shares = [f"{share * 100:g}%" for share in warning_shares(budget)]
    text += f"; {budget.action}s, warns at {' and '.join(shares)}"
    if budget.keep_back:
        text += f", keeps back {budget.keep_back * 100:g}%"
    if budget.per not in SCOPES_WITHOUT_KEY:
        text += f"; work with no key {_ON_MISSING_KEY[budget.on_missing_key]}"
    return text


def _describe_agent(row: AgentRow) -> str:
    text = f"{row.run}: {agent_sources.describe(row)}"
    if row.name:
        text += f"; named {row.name}"
    for ending, pattern in asdict(row.endings).items():
        if pattern is not None:
            text += f"; {ending} if it returns {json.dumps(pattern, ensure_ascii=False)}"
    return text


def _describe_own_prices(settings: Settings) -> Iterator[str]:
    for model, rates in settings.prices.items():
        listed_rates = ", ".join(f"{name}={_format_number(rate)}" for name, rate in rates.items())
        yield f"{model}: {listed_rates}"


def _describe_costs(costs: Mapping[str, float | Decimal]) -> list[str]:
    return [f"{name}: {_format_number(cost)}" for name, cost in costs.items()]


def _describe_price_list(settings: Settings) -> str:
    if settings.update_prices:
        return f"{price_list.describe()}, updated every hour"
    return price_list.describe()


def _cache_price_warnings(settings: Settings) -> Iterator[str]:
    """Yield a warning for each of the app's own prices that has a rate for input but lacks one for cached tokens."""
    for model, rates in settings.prices.items():
        if not rates.get("input_mtok"):
            continue

        # Only some providers bill for writing to the cache, so that rate is expected only if the price list has one.
        expected_rates = ["cache_read_mtok"]
        listed = price_list.find(Endpoint("openai"), [model], None, price_list.Served(), time.time())
        if listed and "cache_write_mtok" in listed.rates:
            expected_rates.append("cache_write_mtok")

        missing = [name for name in expected_rates if name not in rates]
        if missing:
            yield (
                f"the price of {model!r} has no {' and no '.join(missing)}, so those tokens cost the full input_mtok. "
                "If its provider bills cached tokens at another rate, give that too."
            )


def _describe_store(settings: Settings) -> Iterator[str]:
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


def _describe_alerts(settings: Settings) -> str:
    if settings.alert_webhook:
        return "logged, and posted to the webhook, whose URL is not shown"
    return "logged; no webhook is set"


def _describe_web(settings: Settings) -> Iterator[str]:
    if settings.web is None:
        return
    yield "Starlette and FastAPI apps get the middleware"
    for key, header in settings.web.headers.items():
        yield f"{key}: from the header {header}, which only your own gateway may set"


def _describe_options(settings: Settings, config_option: str | None) -> Iterator[str]:
    config_file = config_option or os.environ.get(CONFIG, "").strip()
    yield f"file: {config_file or 'none'}"
    yield f"require_usage: {str(settings.require_usage).lower()}"
    yield f"on_unpriced: {settings.on_unpriced}"
    yield f"max_wait: {_format_number(settings.max_wait)} s"
    yield f"stream_usage: {str(settings.stream_usage).lower()}"
    yield f"normal_finish_reasons: {', '.join(settings.normal_finish_reasons) or 'the known ones'}"
    yield f"final_tools: {', '.join(settings.final_tools) or 'the known ones'}"
    yield f"planned_rounds: {settings.planned_rounds}"
    yield f"span_attributes: {', '.join(settings.span_attributes) or 'none'}"
    if settings.content == "no_content":
        yield "prompts and replies: not exported"
    else:
        yield f"prompts and replies: exported ({settings.content})"


def describe_missing_targets() -> Iterator[str]:
    """Yield a line for each thing that cannot be traced because an installed release lacks what we patch."""
    tables: list[Patches] = []
    for library in LIBRARIES:
        if not is_disabled(library.name):
            tables.extend(library.patches)
    tables.append(SDK_PATCHES)

    for patches in tables:
        for module, targets in patches.targets.items():
            with contained("look for what we patch"):
                loss = describe_loss(module, find_gone(module, targets))
                if loss:
                    yield loss


def _describe_export(destinations: Mapping[str, otlp_env.Destination]) -> Iterator[str]:
    if otlp_env.sdk_disabled(os.environ):
        yield "nothing, as OTEL_SDK_DISABLED is true"
        return

    for signal in otlp_env.SIGNALS:
        is_printed = signal in otlp_env.console_signals(os.environ)
        if is_printed:
            yield f"{signal}: printed on stdout"

        if signal in destinations:
            yield _describe_destination(signal, destinations[signal])
        elif is_printed:
            continue
        elif signal == "traces":
            yield f"{signal}: not sent; only the receipt and --out have them"
        else:
            yield f"{signal}: not sent"
    yield from otlp_env.unserved_exporters(os.environ)

    sampler = os.environ.get("OTEL_TRACES_SAMPLER")
    if sampler:
        yield f"sampler: {sampler} {os.environ.get('OTEL_TRACES_SAMPLER_ARG', '')}"


def _describe_destination(signal: str, destination: otlp_env.Destination) -> str:
    """Describe where a signal is sent. The URL's query and the headers' values are hidden, as they may hold a key."""
    address, question_mark, _ = hide_password(destination.endpoint).partition("?")
    if question_mark:
        address += "?***"

    details = destination.protocol
    headers_variable = otlp_env.setting(os.environ, signal, "HEADERS")
    if headers_variable:
        details += f", with the headers in {headers_variable}"
    return f"{signal}: {address} ({details})"
