"""Checks each setting from a file, a variable or an argument, and adds it to those read so far."""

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
from .._core.budget import ACTIONS, Budget
from .._support import parsing
from . import values
from .settings import CONFIG, CONTENT, VARIABLES, Settings

FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20
_TRACING_OPTIONS = ("require_usage", "stream_usage", "normal_finish_reasons", "update_prices", "span_attributes")
_BUDGET_OPTIONS = ("on_exhausted", "budget", "on_unpriced", "max_wait", "prices", "tools", "routes", "store")
_FILE_KEYS = ("version", *_BUDGET_OPTIONS, *_TRACING_OPTIONS)
_STORE_KEYS = {"url": "store_url", "namespace": "store_namespace", "on_outage": "on_outage"}
_CONTENT_MODES = ("no_content", "span_only", "event_only", "span_and_event")


class Reader:
    """The settings read so far, and what was wrong with the others."""

    def __init__(self, settings: Settings, problems: list[str]) -> None:
        self.settings = settings
        self.problems = problems
        self._folder = Path()  # from which a relative path is taken

    @contextmanager
    def _at(self, place: str, *, bears_on_budgets: bool = True) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._complain(f"{place}: {error}", bears_on_budgets=bears_on_budgets)

    def _complain(self, problem: str, *, bears_on_budgets: bool = True) -> None:
        self.problems.append(problem)
        if bears_on_budgets:
            self._set(budget_problems=(*self.settings.budget_problems, problem))

    def read_file(self, path: Path, setting: str) -> None:
        document: dict[str, Any] = {}
        with self._at(f"{setting}: {parsing.quote(path.name)}"):
            document = _parse(path)
            self._set(file=os.path.abspath(path.expanduser()))
        name = parsing.quote(path.name).strip("'")
        sections: dict[str, Any] = {}
        for key, value in document.items():
            with self._at(name):
                values.put(sections, parsing.one_of(key, _FILE_KEYS, "key"), value)
        if sections.pop("version", FILE_VERSION) not in (FILE_VERSION, str(FILE_VERSION)):
            self._complain(f"{name}: this release reads only version = {FILE_VERSION}")
            return
        self._folder = Path(self.settings.file or "").parent
        for key in filter(sections.__contains__, _FILE_KEYS):
            self.read(f"{name}: {key}", key, sections[key])
        self._folder = Path()

    def look_for_slips(self, environ: Mapping[str, str]) -> None:
        """Complain of each variable whose name is nearly one of ours."""
        known = (*VARIABLES, CONFIG)
        tails = {variable.removeprefix("SPANLEDGER_"): variable for variable in known}
        for variable in environ:
            if variable.upper().startswith("SPANLEDGER_") and variable not in known:
                guess = parsing.nearest(variable.upper().removeprefix("SPANLEDGER_"), tails, 0.8)
                if guess:
                    problem = f"unknown setting {parsing.quote(variable)}. Did you mean {tails[guess]}?"
                    self._complain(problem, bears_on_budgets=guess.lower() not in _TRACING_OPTIONS)

    def require_redis(self) -> None:
        url = self.settings.store_url
        is_redis = url is not None and not url.startswith((SQLITE, MEMORY, WITHHELD))
        if is_redis and importlib.util.find_spec("redis") is None:
            self._complain("the store url needs the redis package: install spanledger with its 'redis' extra")
            self._set(store_url=None)

    def read(self, place: str, name: str, value: Any) -> None:
        with self._at(place, bears_on_budgets=name not in (*_TRACING_OPTIONS, "content")):
            match name:
                case "budget" if isinstance(value, str):
                    self._add_budgets(place, [values.limits(value)])
                case "budget" | "budgets":
                    self._add_budgets(place, value if isinstance(value, list | tuple) else [value])
                case "on_exhausted":
                    self._set_default_action(parsing.one_of(value, ACTIONS, "action"))
                case "prices" if isinstance(value, str):
                    self._add_prices(place, values.price_list(value))
                case "prices":
                    self._add_prices(place, values.table(value))
                case "tools":
                    self._add_tools(place, values.table(value))
                case "routes":
                    self._set(routes=tuple(dict.fromkeys((*values.routes(value), *self.settings.routes))))
                case "store":
                    for key, item in values.table(value, _STORE_KEYS).items():
                        self.read(f"{place}.{key}", _STORE_KEYS[key], item)
                case "store_namespace":
                    self._set(store_namespace=values.namespace(value))
                case "store_url":
                    self._set(store_url=values.store_url(value, self._folder))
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
                case "span_attributes":
                    self._set(span_attributes=values.attribute_names(value))
                case _ if name in _TRACING_OPTIONS:  # A later release can hand on others.
                    self._set(**{name: parsing.flag(value, name)})

    def _set(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)

    def _set_content(self, value: str) -> None:
        """Other instrumentors read the same variable, and some of them take `true`."""
        try:
            wanted = parsing.flag(value, CONTENT)
        except ValueError:
            self._set(content=parsing.one_of(value, _CONTENT_MODES, "value"))
            return
        if wanted:
            problem = f"{CONTENT}={value} does not say where to put content, so none is captured."
            self._warn(f"{problem} Use span_only, event_only or span_and_event.")

    def _warn(self, *warnings: str) -> None:
        self._set(warnings=(*self.settings.warnings, *warnings))

    def _add_budgets(self, place: str, given: Sequence[object]) -> None:
        """A budget replaces all variants of the same name from a source of lower precedence."""
        read: list[tuple[Budget, bool]] = []
        for number, item in enumerate(given, 1):
            with self._at(f"{place} {number}" if len(given) > 1 else place):
                budget, has_action = (item, True) if isinstance(item, Budget) else values.budget(item)
                namesakes = [earlier for earlier, _ in read if budget.name and earlier.name == budget.name]
                if not variants.is_variant(budget, namesakes):
                    raise ValueError(
                        f"two budgets are named {budget.name!r}. Give each its own name, or its own `when`"
                    )
                read.append((budget, has_action))
        taken, named = {budget.name for budget, _ in read}, []
        for budget, has_action in read:
            usual = variants.default_name(budget, "default")
            taken.add(name := budget.name or variants.free_name(usual, taken))
            if name not in (budget.name, usual):
                self._warn(variants.numbered(usual, name))
            is_default = name == "default" and not budget.when
            if is_default and has_action:
                self._set(default_action=budget.action)  # New limits from the environment must not turn a stop off.
            action = self.settings.default_action if is_default else budget.action
            named.append(replace(budget, name=name, action=action))
        merged = {group[0].name: group for group in variants.grouped(self.settings.budgets)}
        for group in variants.grouped(named):
            merged[group[0].name] = group
            self._warn(*variants.unreachable(group))
        self._set(budgets=tuple(budget for group in merged.values() for budget in group))

    def _set_default_action(self, action: Any) -> None:
        self._set(default_action=action)
        budgets = self.settings.budgets
        self._set(budgets=tuple(replace(b, action=action) if b.name == "default" else b for b in budgets))

    def _add_prices(self, place: str, models: Mapping[str, object]) -> None:
        for model, rates in models.items():
            with self._at(f"{place}.{parsing.quote(model)}"):
                name = model.strip().lower()
                if values.is_route_price(name, rates):
                    self._set(route_costs={**self.settings.route_costs, name: values.cost_of_one(rates, "request")})
                else:
                    self._set(prices={**self.settings.prices, name: values.rates(rates)})

    def _add_tools(self, place: str, tools: Mapping[str, object]) -> None:
        for name, tool in tools.items():
            with self._at(f"{place}.{parsing.quote(name)}"):
                self._set(tool_costs={**self.settings.tool_costs, name.strip(): values.tool_cost(tool)})


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 MiB")
        return tomllib.loads(text, parse_float=str)  # As text, 20.000 can be told from 20.0.
    except (OSError, RuntimeError) as error:
        cause = "it nests too deeply" if isinstance(error, RecursionError) else getattr(error, "strerror", error)
        raise ValueError(f"cannot read {str(path)[-300:]!r}: {cause}") from None
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text. Save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {error}") from None
