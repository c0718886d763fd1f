"""Reads another instrumentor's model-call span, and tells whether it is a second record of one of our calls."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from . import names

# Each fact is looked for under the conventions' name, its older spellings, and OpenInference's name, in that order.
_INPUT = (names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = (names.OUTPUT_TOKENS, "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_TOTAL = ("gen_ai.usage.total_tokens", "llm.usage.total_tokens", "llm.token_count.total")
_CACHE_READ = (
    names.CACHE_READ_TOKENS,
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE = (
    names.CACHE_WRITE_TOKENS,
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.cache_write_input_tokens",
    "llm.token_count.prompt_details.cache_write",
)
_REASONING = (
    names.REASONING_TOKENS,
    "gen_ai.usage.reasoning_tokens",
    "llm.usage.reasoning_tokens",
    "llm.token_count.completion_details.reasoning",
)
_REPLY_TEXT = (names.OUTPUT_MESSAGES, "gen_ai.completion.0.content", "llm.output_messages.0.message.content")
_FINISH_REASONS = (names.FINISH_REASONS, "gen_ai.completion.0.finish_reason", "llm.finish_reason")
_COST = ("gen_ai.usage.cost", "llm.cost.total")
_PROVIDER = (names.PROVIDER, "gen_ai.system", "llm.provider", "llm.system")
_OPERATION = (names.OPERATION, "openinference.span.kind")
_REQUESTED_MODEL = (names.REQUEST_MODEL,)
_SERVED_MODEL = (names.RESPONSE_MODEL, "llm.model_name", "embedding.model_name")
_RESPONSE_ID = (names.RESPONSE_ID,)

# The operations in `CALLS` are model calls. Those in `_NOT_CALLS` are not, even if their spans have token counts.
CALLS = ("chat", "text_completion", "generate_content", "embeddings", "LLM", "EMBEDDING")
_NOT_CALLS = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool", "AGENT", "CHAIN", "TOOL")

# A reply with one of these finish reasons has some output.
_REASONS_AFTER_OUTPUT = ("stop", "end_turn", "length", "max_tokens", "tool_call", "tool_calls", "tool_use")

# A response id with one of these prefixes was made up by LangChain, and is not the provider's.
_LANGCHAIN_ID_PREFIXES = ("lc_", "run-")

# These recognise, under any tracer's names, a count of tokens or JSON with such counts, and a model or its provider.
_NAME_OF_COUNT = re.compile(r"tokens|token[._]?(count|usage)|usage[._]details", re.IGNORECASE)
_NAME_OF_NO_USAGE = re.compile(r"^spanledger\.|max|limit|budget|remaining|estimate|per[._]?s|time", re.IGNORECASE)
_NAME_OF_MODEL = re.compile(r"model([._]?(name|id))?$", re.IGNORECASE)
_COUNTS_AS_TEXT = re.compile(r'0*[1-9][\d.]*$|\{.*":\s*[1-9]', re.DOTALL)

_MAX_NUMBER = 2**63


class ThirdPartyCall(NamedTuple):
    """A model call as another instrumentor's span describes it. A field is None if the span does not give it."""

    embedding: bool
    provider: str | None
    requested: str | None  # the model that the request named
    served: str | None  # the model that the response named
    response_id: str | None
    input: int | None
    output: int | None
    cache_read: int
    cache_write: int
    cost_usd: float | None
    unplaced: bool = False  # The span has counts, but we cannot tell what they count, or for how many calls.

    @property
    def has_usage(self) -> bool:
        return self.input is not None or bool(self.output)


class OurCall(NamedTuple):
    """One of our own calls, to compare with a `ThirdPartyCall`. A count is None unless the provider reported it."""

    models: tuple[str | None, ...]
    response_id: str | None
    input: int | None = None
    output: int | None = None


def read(attributes: Mapping[str, object], *, failed: bool) -> ThirdPartyCall | None:
    """Return the call that a span's attributes describe, or None if it is no model call that may have been billed."""
    operation = _first_text(attributes, _OPERATION)
    if operation in _NOT_CALLS:
        return None

    input_tokens = _first_count(attributes, _INPUT)
    output_tokens = _first_count(attributes, _OUTPUT)
    has_counts = input_tokens is not None or output_tokens is not None
    if not has_counts and (failed or operation not in CALLS):
        return None

    requested = _first_text(attributes, _REQUESTED_MODEL)
    served = _first_text(attributes, _SERVED_MODEL)
    if not has_counts and not requested and not served:
        return None

    is_embedding = "embedding" in (operation or "").lower()
    if is_embedding and output_tokens is None:
        output_tokens = 0

    call = ThirdPartyCall(
        embedding=is_embedding,
        provider=_first_text(attributes, _PROVIDER),
        requested=requested,
        served=served,
        response_id=_first_text(attributes, _RESPONSE_ID),
        input=input_tokens,
        output=output_tokens,
        cache_read=_first_count(attributes, _CACHE_READ) or 0,
        cache_write=_first_count(attributes, _CACHE_WRITE) or 0,
        cost_usd=_first_number(attributes, _COST),
    )
    total = _first_count(attributes, _TOTAL)
    reasoning = _first_count(attributes, _REASONING) or 0
    call = _with_inclusive_counts(call, total, reasoning)
    if failed:
        return call
    return _without_placeholders(call, attributes)


def read_unplaced(attributes: Mapping[str, object]) -> ThirdPartyCall | None:
    """Return a call of unknown usage for a span that `read` passes over though it has token counts, or else None.

    The counts may have names that we do not know, or be an agent's sum of calls whose own spans may be absent.
    """
    count_names = [name for name in attributes if _is_name_of_count(name) and _has_count(attributes[name])]
    if not count_names:
        return None

    provider = _first_text(attributes, _PROVIDER)
    model_names = tuple(filter(_NAME_OF_MODEL.search, attributes))
    model = _first_text(attributes, (*_SERVED_MODEL, *_REQUESTED_MODEL, *model_names))
    is_usage = any("usage" in name.lower() or name.startswith("llm.") for name in count_names)
    if not (is_usage or model or provider):  # An app also counts tokens for itself, as when it splits a text.
        return None

    return ThirdPartyCall(
        embedding=False,
        provider=provider,
        requested=model,
        served=None,
        response_id=_first_text(attributes, _RESPONSE_ID),
        input=None,
        output=None,
        cache_read=0,
        cache_write=0,
        cost_usd=None,
        unplaced=True,
    )


def will_be_a_call(attributes: Mapping[str, object]) -> bool:
    """Return whether a span that is still open, and so has no usage yet, records a model call."""
    operation = _first_text(attributes, _OPERATION)
    if operation is None:
        return _first_text(attributes, _REQUESTED_MODEL) is not None
    return operation in CALLS


def same_call(theirs: ThirdPartyCall, ours: OurCall) -> bool:
    """Return whether two records whose times overlap are of the same call.

    Only the records are compared, because an instrumentor's name is no evidence of what it has traced.
    """
    if theirs.response_id and ours.response_id and not theirs.response_id.startswith(_LANGCHAIN_ID_PREFIXES):
        return theirs.response_id == ours.response_id

    their_models = [model.lower() for model in (theirs.requested, theirs.served) if model]
    our_models = [model.lower() for model in ours.models if model]
    both_name_a_model = bool(their_models and our_models)
    if both_name_a_model and not _share_a_model(their_models, our_models):
        return False

    if ours.input is None or not theirs.has_usage:
        return both_name_a_model
    if theirs.input == ours.input:
        return True
    return bool(theirs.output) and theirs.output == ours.output


def _share_a_model(their_models: list[str], our_models: list[str]) -> bool:
    """Return whether a name in one list contains a name in the other, as `gpt-4o-2024-08-06` contains `gpt-4o`."""
    for theirs in their_models:
        for ours in our_models:
            if theirs in ours or ours in theirs:
                return True
    return False


def _with_inclusive_counts(call: ThirdPartyCall, total: int | None, reasoning: int) -> ThirdPartyCall:
    """Return the call with cached tokens inside its input and reasoning tokens inside its output, as we count them."""
    input_tokens = call.input
    output_tokens = call.output
    cached = call.cache_read + call.cache_write

    # A missing input count follows from the total.
    if total is not None and not input_tokens and output_tokens is not None and total > output_tokens:
        input_tokens = total - output_tokens

    # Some instrumentors count as Anthropic does, with the cached tokens outside the input.
    if input_tokens is not None and cached > input_tokens:
        input_tokens += cached
    elif total is not None and input_tokens is not None and output_tokens is not None:
        only_in_total = total - input_tokens - output_tokens
        if only_in_total != reasoning and only_in_total in (cached, cached + reasoning):
            input_tokens += cached

    # Some have the reasoning tokens only in the total, or beside the output.
    if total is not None and input_tokens is not None and total >= input_tokens + (output_tokens or 0):
        output_tokens = total - input_tokens
    if output_tokens is not None and reasoning > output_tokens:
        output_tokens += reasoning

    return call._replace(input=input_tokens, output=output_tokens)


def _without_placeholders(call: ThirdPartyCall, attributes: Mapping[str, object]) -> ThirdPartyCall:
    """Return a successful call with None in place of each 0 that cannot be true.

    Many instrumentors write 0 for a count that they lack.
    """
    if call.input == 0:
        output_tokens = call.output
        if output_tokens == 0 and not call.embedding:
            output_tokens = None
        return call._replace(input=None, output=output_tokens, cost_usd=call.cost_usd or None)

    if call.output == 0 and not call.embedding and _shows_output(attributes):
        return call._replace(output=None)
    return call


def _shows_output(attributes: Mapping[str, object]) -> bool:
    """Return whether the span's finish reason, or else its record of the reply's text, shows that the model wrote."""
    for key in _FINISH_REASONS:
        reason = attributes.get(key)
        if isinstance(reason, list | tuple) and reason:
            reason = reason[0]
        if isinstance(reason, str) and reason:
            return reason.lower() in _REASONS_AFTER_OUTPUT
    return _first_text(attributes, _REPLY_TEXT) is not None


@lru_cache(maxsize=1024)
def _is_name_of_count(name: str) -> bool:
    return _NAME_OF_COUNT.search(name) is not None and _NAME_OF_NO_USAGE.search(name) is None


def _has_count(value: object) -> bool:
    """Return whether a value is a number above 0, or text or a mapping that has one."""
    if isinstance(value, str):
        return _COUNTS_AS_TEXT.match(value) is not None
    if isinstance(value, dict):
        return any(map(_has_count, value.values()))
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _first_text(attributes: Mapping[str, object], keys: tuple[str, ...]) -> str | None:
    """Return the first value under one of `keys` that is text and not empty, or None."""
    for key in keys:
        value = attributes.get(key)
        if isinstance(value, str) and value:
            return value
    return None


def _first_number(attributes: Mapping[str, object], keys: tuple[str, ...]) -> float | None:
    """Return the first value under one of `keys` that is a plausible number, even one written as text, or None."""
    for key in keys:
        value = attributes.get(key)
        if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
            value = float(value)
        if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _MAX_NUMBER:
            return value
    return None


def _first_count(attributes: Mapping[str, object], keys: tuple[str, ...]) -> int | None:
    number = _first_number(attributes, keys)
    if number is None:
        return None
    return int(number)
