"""Lists the names under which each back end reads a cost, and finds the back ends that get our spans.

A back end that finds no cost of its own prices the tokens itself, and so misses tiers, discounts, fees and charges.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from opentelemetry.trace import Span

from . import internals, names
from .attributes import Attributes

BILLED_KINDS = ("model_call", "charge")
"""The kinds of span that get a back end's names. A cost on a turn would be counted twice, or hide those below it."""


class _Bill(NamedTuple):
    """What one model call or charge was billed. A field is None if it is unknown or does not apply."""

    is_charge: bool
    cost: float | None
    served_model: str | None
    input: int | None
    output: int | None
    cache_read: int | None
    cache_write: int | None
    reasoning: int | None


def _langfuse_usage(bill: _Bill) -> str | None:
    """Return the tokens in parts that do not overlap, since Langfuse adds all the parts up."""
    if bill.input is None:
        return None

    cache_read = bill.cache_read or 0
    cache_write = bill.cache_write or 0
    reasoning = bill.reasoning or 0
    parts = {
        "input": bill.input - cache_read - cache_write,
        "input_cached_tokens": cache_read,
        "input_cache_creation": cache_write,
        "output": (bill.output or 0) - reasoning,
        "output_reasoning_tokens": reasoning,
    }
    return json.dumps({name: count for name, count in parts.items() if count > 0})


def _cost_as_json(key: str, bill: _Bill) -> str | None:
    return None if bill.cost is None else json.dumps({key: bill.cost})


# A back end has the name of its SDK's package. An attribute whose value comes out as None is not written.
TABLE: Mapping[str, Mapping[str, Callable[[_Bill], object]]] = {
    "langfuse": {
        "langfuse.observation.cost_details": lambda bill: _cost_as_json("total", bill),
        "langfuse.observation.usage_details": _langfuse_usage,
        "langfuse.observation.model.name": lambda bill: bill.served_model,
        # Langfuse shows no cost on a plain span.
        "langfuse.observation.type": lambda bill: "generation" if bill.is_charge else None,
    },
    "logfire": {
        "operation.cost": lambda bill: bill.cost,
        "gen_ai.usage.cache_creation.input_tokens": lambda bill: bill.cache_write,
    },
    "mlflow": {
        "mlflow.llm.cost": lambda bill: _cost_as_json("total_cost", bill),
    },
    # Phoenix takes no cost from a span. It prices the tokens, by the requested model unless it is given another.
    "phoenix": {
        "llm.model_name": lambda bill: bill.served_model,
        "gen_ai.usage.cache_creation.input_tokens": lambda bill: bill.cache_write,
    },
}
NAMES = frozenset(name for row in TABLE.values() for name in row)
SUMMED_NAMES = tuple(name for name in NAMES if "cost" in name or "usage" in name)
"""The names whose values a back end adds up."""


class Backends:
    """The back ends that get our spans: the one in the settings, and any whose SDK is part of the tracer provider.

    Args:
        setting: The setting `backend`. If it is `none`, no back end is looked for.
        get_provider: Returns the tracer provider that our spans are started on.
    """

    def __init__(self, setting: str | None, get_provider: Callable[[], object]) -> None:
        self._named = [backend for backend in TABLE if backend == setting]
        self._detects = setting != "none"
        self._get_provider = get_provider
        self._found: tuple[object, list[str]] = (None, self._named)  # The latest span's processors, and back ends.

    def add_names(self, attrs: Attributes, span: Span) -> None:
        """Add the back ends' own names to `attrs`, which are the last attributes of a model call or a charge."""
        # An SDK can add its processor at any time, so each span is asked for its own.
        processors = internals.processors_of(span)
        known_processors, backends = self._found
        if processors is not known_processors:
            backends = self._find(processors)
            self._found = (processors, backends)
        if backends:
            attrs.update(_attributes_for(backends, attrs))

    def named_attributes(self, attrs: Attributes) -> Attributes:
        """Return what the back end in the settings reads, for a model call with the attributes `attrs`."""
        return _attributes_for(self._named, attrs)

    def _find(self, processors: Iterable[object]) -> list[str]:
        if not self._detects:
            return []

        packages = set(self._named)
        for part in (self._get_provider(), *processors):
            packages.update(base.__module__.partition(".")[0] for base in type(part).__mro__)
        return [backend for backend in TABLE if backend in packages]


def _attributes_for(backends: Iterable[str], attrs: Attributes) -> Attributes:
    source = attrs.get(names.USAGE_SOURCE)
    if source == "none":  # Its usage may be on a span below, which MLflow would not count under a cost of 0.
        return {}

    bill = _Bill(
        is_charge=source is None,
        cost=attrs.get(names.COST),
        served_model=attrs.get(names.RESPONSE_MODEL),
        input=attrs.get(names.INPUT_TOKENS),
        output=attrs.get(names.OUTPUT_TOKENS),
        cache_read=attrs.get(names.CACHE_READ_TOKENS),
        cache_write=attrs.get(names.CACHE_WRITE_TOKENS),
        reasoning=attrs.get(names.REASONING_TOKENS),
    )
    added = {}
    for backend in backends:
        for name, value_of in TABLE[backend].items():
            value = value_of(bill)
            if value is not None:
                added[name] = value
    return added
