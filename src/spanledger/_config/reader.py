"""Checks each setting from a file, a variable or an argument, and adds it to the settings read so far."""

import importlib.util
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._budgets.shared import MEMORY, SQLITE, WITHHELD
from .._core import variants
from .._core.agents import AgentRow
from .._core.budget import ACTIONS, Budget
from .._support import parsing
from . import agents, alerts, services, values, web
from .settings import BACKENDS, CONFIG, CONTENT, VARIABLES, Settings
from .values import GivenBudget

FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20

_TRACING_OPTIONS = (
    "require_usage",
    "stream_usage",
    "normal_finish_reasons",
    "final_tools",
    "planned_rounds",
    "update_prices",
    "span_attributes",
    "backend",
)
_ALERT_OPTIONS = ("alerts", "alert_webhook", "on_budget")
_BUDGET_OPTIONS = (
    "on_exhausted",
    "budget",
    "on_unpriced",
    "max_wait",
    "prices",
    "tools",
    "routes",
    "services",
    "store",
    "agent",
    "web",
)
_FILE_KEYS = ("version", *_BUDGET_OPTIONS, "alerts", *_TRACING_OPTIONS)  # A file's keys are read in this order.
_HARMLESS_OPTIONS = (*_TRACING_OPTIONS, *_ALERT_OPTIONS, "content")  # Every limit holds without these.
_SETTING_BY_STORE_KEY = {"url": "store_url", "namespace": "store_namespace", "on_outage": "on_outage"}
_CONTENT_MODES = ("no_content", "span_only", "event_only", "span_and_event")

_DEFAULT_BUDGET = "default"  # the name of a budget per turn that was given no name
_VARIABLE_PREFIX = "SPANLEDGER_"
_VARIABLE_SIMILARITY = 0.8  # A name that is this similar to one of ours, from 0 to 1, is taken for a misspelling.


class SettingsReader:
    """The settings that have been read so far, and a message for each setting that was malformed.

    A malformed setting is left out, and reading goes on, so that the user learns of all problems at once.
    """

    def __init__(self, settings: Settings, problems: list[str]) -> None:
        self.settings = settings
        self.problems = problems
        self._base_folder = Path()  # A relative path in a setting starts from this folder.

    def read_file(self, path: Path, setting: str) -> None:
        """Read every setting in a TOML file. `setting` is the argument or the variable that named the file."""
        document: dict[str, Any] = {}
        with self._reporting_errors(f"{setting}: {parsing.quote(path.name)}"):
            document = _parse_toml(path)
            self._set(file=os.path.abspath(path.expanduser()))

        file_name = parsing.quote(path.name).strip("'")
        sections: dict[str, Any] = {}
        for key, value in document.items():
            with self._reporting_errors(file_name):
                values.put_once(sections, parsing.one_of(key, _FILE_KEYS, "key"), value)

        version = sections.pop("version", FILE_VERSION)
        if version not in (FILE_VERSION, str(FILE_VERSION)):
            self._add_problem(f"{file_name}: this release reads only version = {FILE_VERSION}")
            return

        self._base_folder = Path(self.settings.file or "").parent
        for key in _FILE_KEYS:
            if key in sections:
                self.read(f"{file_name}: {key}", key, sections[key])
        self._base_folder = Path()

    def read(self, source: str, name: str, value: Any) -> None:
        """Check and apply the setting `name`. `source` says where it was given, and begins any message about it."""
        affects_budgets = name not in _HARMLESS_OPTIONS
        with self._reporting_errors(source, affects_budgets=affects_budgets):
            match name:
                case "budget" if isinstance(value, str):
                    self._add_budgets(source, [values.limits(value)])
                case "budget" | "budgets" if isinstance(value, list | tuple):
                    self._add_budgets(source, value)
                case "budget" | "budgets":
                    self._add_budgets(source, [value])
                case "agent" | "agents" if isinstance(value, list | tuple):
                    self._add_agents(source, value)
                case "agent" | "agents":
                    self._add_agents(source, [value])
                case "web":
                    self._set(web=web.settings(value))
                case "alerts":
                    for key, item in values.table(value, ("webhook",)).items():
                        self.read(f"{source}.{key}", "alert_webhook", item)
                case "alert_webhook":
                    self._set(alert_webhook=alerts.webhook_url(value))
                case "on_budget":
                    self._set(on_budget=alerts.function(value))
                case "on_exhausted":
                    self._set_default_action(parsing.one_of(value, ACTIONS, "action"))
                case "prices" if isinstance(value, str):
                    self._add_prices(source, values.price_list(value))
                case "prices":
                    self._add_prices(source, values.table(value))
                case "tools":
                    self._add_tool_costs(source, values.table(value))
                case "routes":
                    self._add_routes(values.routes(value))
                case "services":
                    self._set(services=services.patterns(value))
                case "store":
                    for key, item in values.table(value, _SETTING_BY_STORE_KEY).items():
                        self.read(f"{source}.{key}", _SETTING_BY_STORE_KEY[key], item)
                case "store_namespace":
                    self._set(store_namespace=values.namespace(value))
                case "store_url":
                    self._set(store_url=values.store_url(value, self._base_folder))
                case "on_unpriced":
                    self._set(on_unpriced=parsing.one_of(value, ("refuse", "warn"), "on_unpriced"))
                case "on_outage":
                    self._set(on_outage=parsing.one_of(value, ("ration", "refuse", "local"), "on_outage"))
                case "max_wait":
                    self._set(max_wait=values.seconds(value, "max_wait"))
                case "content":
                    self._set_content(value)
                case "normal_finish_reasons":
                    self._set(normal_finish_reasons=values.word_list(value))
                case "final_tools":
                    self._set(final_tools=values.word_list(value))
                case "planned_rounds":
                    self._set(planned_rounds=values.whole_number(value, name))
                case "span_attributes":
                    self._set(span_attributes=values.attribute_names(value))
                case "backend":
                    self._set(backend=parsing.one_of(value, BACKENDS, "backend"))
                case "require_usage" | "stream_usage" | "update_prices":
                    self._set(**{name: parsing.flag(value, name)})
                # Any other name is ignored, because a parent process of a later release can hand it on.

    def check_variable_names(self, environ: Mapping[str, str]) -> None:
        """Report each variable whose name looks like a misspelling of one of ours."""
        known = (*VARIABLES, CONFIG)
        known_by_suffix = {variable.removeprefix(_VARIABLE_PREFIX): variable for variable in known}

        for variable in environ:
            if variable in known or not variable.upper().startswith(_VARIABLE_PREFIX):
                continue
            suffix = variable.upper().removeprefix(_VARIABLE_PREFIX)
            guess = parsing.nearest(suffix, known_by_suffix, _VARIABLE_SIMILARITY)
            if guess:
                problem = f"unknown setting {parsing.quote(variable)}. Did you mean {known_by_suffix[guess]}?"
                self._add_problem(problem, affects_budgets=guess.lower() not in _HARMLESS_OPTIONS)

    def require_redis(self) -> None:
        """Report and remove a Redis URL if the redis package is not installed."""
        url = self.settings.store_url
        is_redis = url is not None and not url.startswith((SQLITE, MEMORY, WITHHELD))
        if is_redis and importlib.util.find_spec("redis") is None:
            self._add_problem("the store url needs the redis package: install spanledger with its 'redis' extra")
            self._set(store_url=None)

    @contextmanager
    def _reporting_errors(self, source: str, *, affects_budgets: bool = True) -> Iterator[None]:
        """Turn a `ValueError` in the block into a problem, whose message begins with `source`."""
        try:
            yield
        except ValueError as error:
            self._add_problem(f"{source}: {error}", affects_budgets=affects_budgets)

    def _add_problem(self, problem: str, *, affects_budgets: bool = True) -> None:
        self.problems.append(problem)
        if affects_budgets:
            self._set(budget_problems=(*self.settings.budget_problems, problem))

    def _warn(self, *warnings: str) -> None:
        self._set(warnings=(*self.settings.warnings, *warnings))

    def _set(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)

    def _set_content(self, value: str) -> None:
        """Set where content is captured. Other instrumentors take `true` for the same variable, so that only warns."""
        try:
            is_on = parsing.flag(value, CONTENT)
        except ValueError:
            self._set(content=parsing.one_of(value, _CONTENT_MODES, "value"))
            return

        if is_on:
            problem = f"{CONTENT}={value} does not say where to put content, so none is captured."
            self._warn(f"{problem} Use span_only, event_only or span_and_event.")

    def _add_budgets(self, source: str, items: Sequence[object]) -> None:
        """Add budgets. Each replaces all variants of the same name that came from a source of lower precedence."""
        budgets = self._name_budgets(self._parse_budgets(source, items))

        variants_by_name = {group[0].name: group for group in variants.grouped(self.settings.budgets)}
        for group in variants.grouped(budgets):
            variants_by_name[group[0].name] = group
            self._warn(*variants.unreachable(group))

        merged: list[Budget] = []
        for group in variants_by_name.values():
            merged.extend(group)
        self._set(budgets=tuple(merged))

    def _parse_budgets(self, source: str, items: Sequence[object]) -> list[GivenBudget]:
        """Return the valid budgets among `items`, which are tables or `Budget` objects, and report the others."""
        parsed: list[GivenBudget] = []
        for number, item in enumerate(items, 1):
            item_source = f"{source} {number}" if len(items) > 1 else source
            with self._reporting_errors(item_source):
                given = values.budget(item)
                name = given.budget.name
                namesakes = [earlier.budget for earlier in parsed if name and earlier.budget.name == name]
                if not variants.is_variant(given.budget, namesakes):
                    raise ValueError(f"two budgets are named {name!r}. Give each its own name, or its own `when`")
                parsed.append(given)
        return parsed

    def _name_budgets(self, parsed: Sequence[GivenBudget]) -> list[Budget]:
        """Return the budgets with a name each. The default budget also gets the default action, if it states none."""
        taken = {given.budget.name for given in parsed}
        budgets = []
        for budget, states_action in parsed:
            name = budget.name
            if not name:
                default_name = variants.default_name(budget, _DEFAULT_BUDGET)
                name = variants.free_name(default_name, taken)
                taken.add(name)
                if name != default_name:
                    self._warn(variants.renaming_warning(default_name, name))

            action = budget.action
            if name == _DEFAULT_BUDGET and not budget.when:
                if states_action:
                    # The action is remembered, so that new limits from the environment do not turn a stop off.
                    self._set(default_action=budget.action)
                action = self.settings.default_action

            budgets.append(replace(budget, name=name, action=action))
        return budgets

    def _set_default_action(self, action: Any) -> None:
        """Set the action of the default budget, whether that budget has been read already or comes later."""
        budgets = []
        for budget in self.settings.budgets:
            if budget.name == _DEFAULT_BUDGET:
                budget = replace(budget, action=action)
            budgets.append(budget)
        self._set(default_action=action, budgets=tuple(budgets))

    def _add_agents(self, source: str, items: Sequence[object]) -> None:
        """Add the rows of agents. Each replaces one for the same function from a source of lower precedence."""
        added: dict[str, AgentRow] = {}
        for number, item in enumerate(items, 1):
            with self._reporting_errors(f"{source} {agents.label(item, number)}"):
                row = agents.row(item)
                values.put_once(added, row.run, row)

        earlier = {row.run: row for row in self.settings.agents}
        self._set(agents=tuple((earlier | added).values()))

    def _add_prices(self, source: str, prices: Mapping[str, object]) -> None:
        """Add the user's own prices, each of which is for a model or for a route."""
        for key, price in prices.items():
            with self._reporting_errors(f"{source}.{parsing.quote(key)}"):
                name = key.strip().lower()
                if values.is_route_price(name, price):
                    cost = values.cost_of_one(price, "request")
                    self._set(route_costs={**self.settings.route_costs, name: cost})
                else:
                    rates = values.rates(price)
                    self._set(prices={**self.settings.prices, name: rates})

    def _add_tool_costs(self, source: str, tools: Mapping[str, object]) -> None:
        for name, price in tools.items():
            with self._reporting_errors(f"{source}.{parsing.quote(name)}"):
                cost = values.tool_cost(price)
                self._set(tool_costs={**self.settings.tool_costs, name.strip(): cost})

    def _add_routes(self, routes: Sequence[tuple[str, str]]) -> None:
        """Put routes before those that came from a source of lower precedence, because the first match wins."""
        distinct_routes = dict.fromkeys((*routes, *self.settings.routes))
        self._set(routes=tuple(distinct_routes))


def portable_sections(path: Path) -> dict[str, Any]:
    """Return the sections of a settings file that can hold neither a path nor a secret, in the order of reading."""
    sections = values.table(_parse_toml(path), _FILE_KEYS)
    portable_keys = [key for key in (*_BUDGET_OPTIONS, *_TRACING_OPTIONS) if key != "store"]
    return {key: sections[key] for key in portable_keys if key in sections}


def _parse_toml(path: Path) -> dict[str, Any]:
    """Return the contents of a settings file, or raise a `ValueError` that says why it cannot be read."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 MiB")
        return tomllib.loads(text, parse_float=str)  # Floats stay text, so that 20.000 can be told from 20.0.
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        if isinstance(error, RecursionError):
            cause = "it nests too deeply"
        raise ValueError(f"cannot read {values.quote_path(str(path))}: {cause}") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {error}") from None
