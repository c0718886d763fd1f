"""Defines `WireFormat`, the base class for reading one API's JSON, and the helpers that its subclasses share."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from ..._core.facts import NO_ID, Answers, Endpoint, Prompt, Reply, Request
from ..._core.prompts import text_size
from . import gateway_caches, gemini_usage, stated_cost, tool_choices
from .json_values import Json, count, integer, number, text
from .large_json import BULKY_KEYS

EARLY_REFUSALS = "refusals_before_output"
"""The unit for a refusal that came before any output, when we cannot tell whether Anthropic billed it.

Anthropic bills some such refusals and not others. The unit has no rate.
"""

MAX_KEPT_CHARACTERS = 1 << 20
"""How much of a long stream's text is kept, and how much of its thinking. Content capture could keep no more."""

MAX_UNIT_NAME = 40
"""A name that a server gives is cut to this length before it goes into the name of a unit."""

BEDROCK_COUNT_HEADERS = (
    "x-amzn-bedrock-input-token-count",
    "x-amzn-bedrock-output-token-count",
    "x-amzn-bedrock-cache-read-input-token-count",
    "x-amzn-bedrock-cache-write-input-token-count",
)
_AZURE_MODEL_HEADER = "x-ms-served-model"
_BEDROCK_TIER_HEADER = "x-amzn-bedrock-service-tier"
_BEDROCK_LATENCY_HEADER = "x-amzn-bedrock-performanceconfig-latency"
_GEMINI_TIER_HEADER = "x-gemini-service-tier"

REPLY_HEADERS = (
    _AZURE_MODEL_HEADER,
    _BEDROCK_TIER_HEADER,
    _BEDROCK_LATENCY_HEADER,
    _GEMINI_TIER_HEADER,
    *BEDROCK_COUNT_HEADERS,
    *stated_cost.HEADERS,
    *gateway_caches.HEADERS,
)
"""Every response header that a format's `read_headers` reads. Other headers are not kept."""

_REFUSAL_REASONS = frozenset(("refusal", "content_filter", "content_filtered"))


class RequestOption(NamedTuple):
    """Says how one key of a request's body fills a field of `Request`."""

    field: str
    read: Callable[[object], object]  # Converts the key's value. If it returns None, the field is left as it is.


class ChunkKind:
    """The roles that an item can have in a parsed stream.

    This is not an `Enum`, because looking up an enum's member for every chunk is slow on Python 3.11.
    """

    CONTENT = 0  # A piece of the answer. This is the only kind that is false.
    FINISH = 1  # The answer is over, but its usage may follow.
    TRAILER = 2  # An item with neither a piece of the answer nor usage.
    USAGE = 3  # An item with nothing but usage.
    LAST = 4  # The last item of the stream.
    FINISH_WITH_USAGE = 5  # The answer is over, and this item has its usage.


def tool_call_alias(position: int, name: str = "") -> str:
    """Return the name by which a tool call that has no id is matched with its answer.

    `position` is the call's position in the reply or, if `name` is given, among the calls to that tool.
    """
    return f"{NO_ID} {name} {position}"


class WireFormat:
    """The reader of one API's JSON, whichever library sends it.

    The class reads requests: `request` turns a body into a `Request`. An instance reads one response into
    `self._reply`. It is given a whole response through `read_body`, or a stream through `read_event`, and is then asked
    for its `reply`. A stream can be cut short, so `reply` must work after any event. An instance must also survive
    `copy.deepcopy`, which `Body` uses on long streams.

    To add a format:

    1. Subclass this class in a new file of this package, and set the class attributes that differ.
    2. Implement `read_body`, and `read_event` if a stream's events are not shaped like a whole response. Set the
       reply's `usage`. Set `final_usage` once the counts are the billed ones, and `complete` once the answer has ended.
    3. Override `request` if `prompt_keys` and `options` cannot describe the request, and `answers_in` if the API has
       tools.
    4. Add a rule to `ROUTE_RULES` in `http/routes.py`. The transports for httpx, aiohttp and requests then read the
       format, and the fuzz tests find it.

    A server can send anything, so read values through `json_values`, whose functions do not raise for a wrong type.
    `mistral_ocr.py` is the smallest example, and `ollama.py` is a small one with streams and tools.
    """

    operation: ClassVar[str] = "chat"
    """The name of the operation, which the call's span carries."""

    provider: ClassVar[str] = "openai"
    """The provider to assume when the host does not name one."""

    prompt_keys: ClassVar[tuple[str, ...]] = ("input",)
    """The keys of a request's body that hold the messages, the system prompt and the tools, in that order."""

    options: ClassVar[dict[str, RequestOption]] = {
        "temperature": RequestOption("temperature", number),
        "top_p": RequestOption("top_p", number),
        "seed": RequestOption("seed", integer),
        "service_tier": RequestOption("tier", text),
        "max_tokens": RequestOption("max_output", count),
        "tools": RequestOption("offers_tools", bool),
    }
    """The other keys of a request's body that are read. If two keys fill the same field, the later key wins."""

    needs_usage_option: ClassVar[bool] = False
    """Whether a stream reports its usage only if the request asks for it."""

    usage_follows_finish: ClassVar[bool] = False
    """Whether a stream sends its usage after its finish reason, without being asked."""

    can_run_in_background: ClassVar[bool] = False
    """Whether a response can say that the work is still queued, so that a later poll has the usage."""

    is_json_lines: ClassVar[bool] = False
    """Whether a response has one JSON object on each line."""

    bulky_keys: ClassVar[frozenset[bytes]] = BULKY_KEYS
    """The keys, with their quotes, whose values are dropped from a large response before it is parsed."""

    event_markers: ClassVar[re.Pattern[bytes] | None] = None
    """A pattern that is found in each event of a stream that holds more than text.

    An event in the middle of a stream that lacks it can be skipped. If this is None, every event is read. The whole
    stream is searched, which is quickest if the pattern begins with one fixed byte.
    """

    def __init__(self) -> None:
        self._reply = Reply()

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        """Return what a request's body asks for. `stream` is whether the caller knows it to ask for a stream."""
        model = text(body.get("model"))
        prompt = Prompt(*map(body.get, cls.prompt_keys))
        request = Request(cls.operation, endpoint, model, prompt, stream, cls.answers_in)

        for key in cls.options:
            if key in body:
                option = cls.options[key]
                value = option.read(body[key])
                if value is not None:
                    setattr(request, option.field, value)
        if "tool_choice" in body:
            tool_choices.read(request, body["tool_choice"])
        return request

    @staticmethod
    def answers_in(messages: object) -> Answers:
        """Return the ids of the tool calls that a request's messages answer, each with whether its answer is an error.

        Only the messages after the model's last message count.
        """
        return {}

    @staticmethod
    def chunk_kind(item: Any) -> int:
        """Return the `ChunkKind` of an item that a Stainless client has parsed from a stream.

        This runs for every item, so it must do very little.
        """
        return ChunkKind.CONTENT

    def read_body(self, body: Json) -> None:
        """Read a whole response that was not streamed."""
        raise NotImplementedError

    def read_event(self, event: Json) -> None:
        """Read one event of a stream. By default, an event is taken to be shaped like a whole response."""
        self.read_body(event)

    def read_done(self) -> None:
        """Note that the stream has sent its `[DONE]` event."""

    def read_end(self) -> None:
        """Note that all of the body has arrived. A format with no last event of its own cannot tell that otherwise."""

    def reply(self) -> Reply:
        """Return what the response has said so far. This can be called more than once."""
        return self._reply

    @classmethod
    def read_headers(cls, reply: Reply, headers: Json, *, streamed: bool) -> None:
        """Add to `reply` what clouds and gateways say in the headers, whichever format the body is in."""
        # On Azure, the body of a Responses call has the deployment's name in place of the model's.
        reply.model = text(headers.get(_AZURE_MODEL_HEADER)) or reply.model

        # On Bedrock, the model's own body does not know the tier.
        reply.tier = text(headers.get(_BEDROCK_TIER_HEADER)) or reply.tier
        if reply.tier is None and _GEMINI_TIER_HEADER in headers:
            reply.tier = gemini_usage.tier_of(headers[_GEMINI_TIER_HEADER])
        if headers.get(_BEDROCK_LATENCY_HEADER) == "optimized":
            reply.speed = "optimized"

        reply.replayed = gateway_caches.is_hit(headers)
        if reply.stated_cost is None and not streamed:
            reply.stated_cost = stated_cost.in_headers(headers)

    def trim_text(self) -> None:
        """Drop the text of a long stream beyond what content capture could keep, and remember only its size."""
        reply = self._reply
        for parts in (reply.text, reply.thinking):
            joined = "".join(parts)
            reply.dropped_tokens += text_size(joined[MAX_KEPT_CHARACTERS:])
            parts[:] = [joined[:MAX_KEPT_CHARACTERS]]

    def _read_cost(self, fields: Json) -> None:
        """Keep the cost that a gateway or the provider states in `fields`, if there is one."""
        cost = stated_cost.in_fields(fields)
        if cost is not None:
            self._reply.stated_cost = cost

    def _read_common_fields(self, body: Json) -> None:
        """Read the id, model, cost and tier, which most APIs put at the top of a response under the same keys."""
        reply = self._reply
        reply.id = reply.id or text(body.get("id"))
        reply.model = text(body.get("model")) or reply.model
        if "cost" in body:
            self._read_cost(body)
        if "service_tier" in body:
            reply.tier = text(body["service_tier"]) or reply.tier


def flag_early_refusal(reply: Reply) -> None:
    """Add the `EARLY_REFUSALS` unit to the reply's usage if Claude refused before it wrote anything.

    This is for the formats that do not pass on the refusal's category, which decides whether it is billed.
    """
    if not reply.usage or reply.usage[0].output:
        return
    if "claude" not in (reply.model or ""):
        return
    if _REFUSAL_REASONS & {*reply.finish_reasons, *reply.hints}:
        reply.usage[0].add_unit(EARLY_REFUSALS)
