"""Defines what adapters report about a model call, in terms that belong to no client library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PICO = 10**12
"""Money is a whole number of picodollars, which holds any per-token rate exactly."""

EMBEDDINGS = "embeddings"
BATCH = "batch"
OTHER = "other"

TEXT_OPERATIONS = frozenset(("chat", "text_completion", "generate_content", "classify"))
"""These operations answer a prompt, and so can decide a turn's outcome. Any other operation is a side call."""

ESTIMATED_OPERATIONS = TEXT_OPERATIONS | {EMBEDDINGS}
"""These operations are estimated from their text if they report no usage. Others are unmetered, but for timed audio."""

NO_ID = "(no id)"
"""Begins a `ToolRequest.alias` that holds only the tool call's position."""

RESERVED_PREFIXES = ("gen_ai.", "spanledger.", "error.")
"""An attribute of the app's with one of these prefixes would be mistaken for a fact about a call."""

CONVERSATION = "gen_ai.conversation.id"
"""This name is both a span attribute and a key that budgets are counted per."""


@dataclass(slots=True)
class Usage:
    """The tokens and other units that one model billed. Each detailed token count is a part of `input` or `output`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # the part of `cache_write` that is cached for an hour
    reasoning: int = 0
    input_audio: int = 0
    output_audio: int = 0
    web_searches: int = 0
    model: str | None = None  # set only if the model that billed is not the model that replied
    stated_cost: int | None = None  # in picodollars; 0 for usage that the provider reports but does not bill
    units: Mapping[str, float] | None = None
    """Other billed units, by genai-prices' name for each. A unit that genai-prices does not name has no rate."""
    input_range: tuple[int, int] | None = None
    """In the sum of a batch, the least and the most input tokens of one request. A rate can depend on that size."""

    def __post_init__(self) -> None:
        # Some servers report details that exceed their totals. We trust the totals.
        if self.cache_read or self.cache_write or self.input_audio:
            self.cache_read = min(self.cache_read, self.input)
            self.cache_write = min(self.cache_write, self.input - self.cache_read)
            self.input_audio = min(self.input_audio, self.input - self.cache_read - self.cache_write)
        if self.cache_write_1h or self.reasoning or self.output_audio:
            self.cache_write_1h = min(self.cache_write_1h, self.cache_write)
            self.reasoning = min(self.reasoning, self.output)
            self.output_audio = min(self.output_audio, self.output - self.reasoning)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Restore pickled usage, with defaults for the fields that an earlier release did not pickle."""
        self.units = None
        self.input_range = None
        _, slots = state
        for name, value in slots.items():
            setattr(self, name, value)

    @property
    def has_other_units(self) -> bool:
        """Whether anything but text tokens was billed."""
        return bool(self.units or self.web_searches or self.input_audio or self.output_audio)

    def other_units(self) -> dict[str, float]:
        """Return the count of each billed unit that is not text tokens. Units with a count of 0 are left out."""
        counts: dict[str, float] = {
            "input_audio_tokens": self.input_audio,
            "output_audio_tokens": self.output_audio,
            "web_searches": self.web_searches,
        }
        if self.units:
            counts.update(self.units)
        return {unit: count for unit, count in counts.items() if count}

    def add_unit(self, unit: str, count: float = 1) -> None:
        """Add `count` to one of `units`. The mapping is replaced, because copies of this usage may share it."""
        if count:
            units = self.units or {}
            self.units = {**units, unit: units.get(unit, 0) + count}


class Plan(NamedTuple):
    """The expected usage of one model by a request that is not a single prompt, such as a batch or speech."""

    usage: Usage
    open_replies: int = 0  # how many replies have no small cap on their output, and so are not in `usage`


@dataclass(slots=True)
class ToolRequest:
    """A tool call that a reply asks for."""

    id: str | None
    name: str
    arguments: object = ""  # None if we have not seen the arguments
    alias: str | None = None  # identifies the tool's answer, in a format whose answers do not repeat the id


Answers = Mapping[str, bool]
"""Maps the id or alias of each tool call that a request answers to whether that answer is an error."""


class Prompt(NamedTuple):
    """The caller's own prompt objects. They are read only to estimate, to recognise a resend or to capture content."""

    messages: object = None
    system: object = None
    tools: object = None


class Endpoint(NamedTuple):
    """The provider and the address that a call is sent to."""

    provider: str
    url: str | None = None
    host: str | None = None
    port: int | None = None


@dataclass(slots=True)
class Request:
    """What a model call asks for."""

    operation: str
    endpoint: Endpoint
    model: str | None
    prompt: Prompt
    stream: bool = False
    answers_in: Callable[[object], Answers] = lambda messages: {}
    """Finds the tools' answers in the prompt's messages. It is called only for a call inside a turn."""
    max_output: int | None = None  # the cap on the output tokens of each choice
    choices: int = 1
    temperature: float | None = None
    top_p: float | None = None
    tier: str | None = None
    offers_tools: bool = False
    forces_tool: bool = False
    continues: bool = False  # The server holds the history, so the prompt has only what is new.
    keys: Mapping[str, Any] | None = None
    wanted_finish: str | None = None  # a finish reason that is a normal end for this request alone
    route: str | None = None  # the URL's path without ids, if the call may turn out to be unmetered
    seed: int | None = None
    output_type: str | None = None  # `text`, `json`, `image` or `speech`, if the request asks for a type
    search_unit: str | None = None  # the unit of an offered search tool, if the price list lacks that tool's fee
    plans: Callable[[], Sequence[Plan]] | None = None  # It is called only when the plans are needed.
    timeout: object = None  # the client's timeout, in the form that the client takes
    allowed_tools: tuple[str, ...] | None = None  # the only tools that the model may call; None if it may call any
    has_stored_tools: bool = False  # The server may hold tools that the request does not list.


@dataclass(slots=True)
class Reply:
    """What a model's response has said so far."""

    id: str | None = None
    model: str | None = None
    tier: str | None = None
    speed: str | None = None
    region: str | None = None
    stated_cost: int | None = None  # the whole call's cost in picodollars, as a gateway or the provider states it
    usage: Sequence[Usage] = ()
    final_usage: bool = False  # false while the rest of a stream could still raise the counts
    complete: bool = False
    queued: bool = False  # true for a background response that has yet to run
    retrievable: bool = False  # Any process can fetch the usage again by the response's id.
    error: str | None = None  # a failure that the response reported, with no exception raised
    finish_reasons: list[str] = field(default_factory=list)
    hints: tuple[str, ...] = ()  # further words for how the reply ended, such as a refusal in a field of its own
    tool_requests: list[ToolRequest] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    dropped_tokens: float = 0  # the rough size of text that was too long to keep
    replayed: bool = False  # A gateway answered from its cache, and asked no provider.
    sources: int | None = None  # how many sources the model's searches found, in a format that lists them
    audio_seconds: float = 0  # the input's length as we measured it, to estimate a transcription that has no usage

    @property
    def has_output(self) -> bool:
        """Whether the model was seen to write anything."""
        return bool(self.tool_requests) or any(self.text) or any(self.thinking)

    def hint(self, word: object) -> None:
        """Add `word` to `hints`, if it is text and is not there yet."""
        if isinstance(word, str) and word not in self.hints:
            self.hints += (word,)


ReplySource = Callable[[], Reply]
