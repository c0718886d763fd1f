"""The settings in force. Arguments come before the environment, and that before the file."""

import importlib.util
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._budgets.shared import MEMORY, SQLITE, WITHHELD
from .._core import variants
from .._core.budget import ACTIONS, Budget
from .._support import parsing, warn_once
from . import handing_on, values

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
FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20
_TRACING_OPTIONS = ("require_usage", "stream_usage", "normal_finish_reasons", "update_prices", "span_attributes")
_BUDGET_OPTIONS = ("on_exhausted", "budget", "on_unpriced", "max_wait", "prices", "tools", "routes", "store")
_FILE_KEYS = ("version", *_BUDGET_OPTIONS, *_TRACING_OPTIONS)
_STORE_KEYS = {"url": "store_url", "namespace": "store_namespace", "on_outage": "on_outage"}
_IN_PLACE_OF = "in_place_of"
_CONTENT_MODES = ("no_content", "span_only", "event_only", "span_and_event")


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


def load(
    environ: Mapping[str, str] = os.environ, *, earlier: Settings | None = None, **arguments: Any
) -> tuple[Settings, list[str]]:
    """Return the settings, less each one that is malformed, and a message for each of those.

    All of the `earlier` settings stay, except those that an argument names or that a variable has changed since.
    A child process begins with the arguments that its parent was given.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    calls = [*handing_on.received(environ), given] if earlier is None else [given]
    settings = Settings() if earlier is None or earlier.budget_problems else earlier
    problems: list[str] = []
    for call in calls:
        settings, found = _load_call(environ, settings, call)
        problems += [problem for problem in found if problem not in problems]
    return settings, problems


def _load_call(
    environ: Mapping[str, str], earlier: Settings, arguments: Mapping[str, Any]
) -> tuple[Settings, list[str]]:
    problems: list[str] = []
    variables = _variables_in(environ)
    given = dict(arguments)
    config = given.pop("config", None)
    absolute = _with_absolute_paths(variables)
    # A parent's argument took the place of the file that its own variable named, and not of one that is the child's.
    if given.pop(_IN_PLACE_OF, absolute.get(CONFIG)) != absolute.get(CONFIG) and not earlier.calls:
        earlier, problems = _load_call(environ, earlier, {})
    reader = _Reader(earlier, problems)
    if given.get("store_url") == WITHHELD and STORE_URL in variables:
        del given["store_url"]
    changed = {name: value for name, value in variables.items() if earlier.variables.get(name) != absolute[name]}
    path = config or changed.get(CONFIG)
    if path:
        reader.read_file(Path(path), "config" if config else CONFIG)
        changed = variables  # They come before the file.
    for variable, name in VARIABLES.items():
        if variable in changed and name not in earlier.arguments:
            reader.read(variable, name, changed[variable])
    reader.look_for_slips(environ)
    for name, value in given.items():
        reader.read(f"instrument({name}=...)", name, value)
    reader.require_redis()
    settings = replace(reader.settings, variables=absolute, arguments=earlier.arguments.union(given))
    if not any(budget.window for budget in earlier.budgets):  # Else its totals would be left behind.
        settings = replace(settings, app=_app(environ, settings))
    if "store_url" in given and settings.store_url:
        given["store_url"] = handing_on.without_password(settings.store_url)
    if config:
        given |= {"config": settings.file, _IN_PLACE_OF: absolute.get(CONFIG)}
    if not reader.problems:
        settings = replace(settings, calls=handing_on.with_call(earlier.calls, given))
    return settings, reader.problems


def _app(environ: Mapping[str, str], settings: Settings) -> str | None:
    service = environ.get(SERVICE_NAME, "").strip()
    if service:
        return f"service {service}"
    return f"file {settings.file}" if settings.file else None


def _with_absolute_paths(variables: Mapping[str, str]) -> dict[str, str]:
    absolute = dict(variables)
    with suppress(OSError, ValueError):  # It is named when the variable is read.
        if CONFIG in variables:
            absolute[CONFIG] = os.path.abspath(os.path.expanduser(variables[CONFIG]))
        if STORE_URL in variables:
            absolute[STORE_URL] = values.store_url(variables[STORE_URL], Path())
    return absolute


def for_inheriting(settings: Settings) -> dict[str, str]:
    """Return the variables to set, so that a child which inherits them has these settings in any working folder."""
    variables = {name: settings.variables[name] for name in (CONFIG, STORE_URL) if name in settings.variables}
    calls = handing_on.as_variable(settings.calls)
    if len(calls) > handing_on.MAX_CALLS_BYTES:
        warn_once("calls", "the arguments of instrument() are too long to hand to child processes. Put them in a file.")
    elif any(call != "{}" for call in settings.calls):
        variables[handing_on.CALLS] = calls
    return variables


def for_spelled_out(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a child needs to be traced and capped, if it inherits none."""
    settings = (CONFIG, SERVICE_NAME, DISABLED, *VARIABLES)
    variables = {name: value for name, value in environ.items() if name in settings or name.startswith("_SPANLEDGER_")}
    if STORE_URL in variables:
        variables[STORE_URL] = handing_on.without_password(variables[STORE_URL])
    return variables


def _variables_in(environ: Mapping[str, str]) -> dict[str, str]:
    """Return those of our variables that are set, without spaces and quotes around their values."""
    found = {variable: environ.get(variable, "").strip().strip("\"'").strip() for variable in (CONFIG, *VARIABLES)}
    return {variable: value for variable, value in found.items() if value}


def is_disabled(library: str) -> bool:
    """Whether OpenTelemetry's standard variable turns our instrumentor of `library` off."""
    disabled = os.environ.get(DISABLED, "").lower().replace(" ", "").split(",")
    return f"spanledger_{library}" in disabled


class _Reader:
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
