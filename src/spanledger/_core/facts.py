"""What adapters tell us about a model call, in no library's terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PICO = 10**12
"""Money is a whole number of picodollars, which holds any per-token rate exactly."""

EMBEDDINGS, BATCH, OTHER = "embeddings", "batch", "other"
TEXT_OPERATIONS = frozenset(("chat", "text_completion", "generate_content", "classify"))
"""These answer a prompt, and so can decide a turn's outcome. Any other operation is a side call."""
ESTIMATED_OPERATIONS = TEXT_OPERATIONS | {EMBEDDINGS}
"""Without usage these are estimated from their text. Any other operation is then unmetered."""

NO_ID = "(no id)"  # begins a `ToolRequest.alias` that is only a position
RESERVED_PREFIXES = ("gen_ai.", "spanledger.", "error.")  # An app's attribute would pass for a fact about a call.
CONVERSATION = "gen_ai.conversation.id"  # both an attribute and a key that budgets are counted per


@dataclass(slots=True)
class Usage:
    """The tokens that one model billed. Every detail is a part of `input` or `output`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning: int = 0
    input_audio: int = 0
    output_audio: int = 0
    web_searches: int = 0
    model: str | None = None  # when it is not the model that replied
    stated_cost: int | None = None  # 0 for what the provider reports but does not bill
    units: Mapping[str, float] | None = None
    """What else was billed, by genai-prices' name for the unit. One that it has no name for has no rate either."""
    input_range: tuple[int, int] | None = None
    """For the sum of a batch: the least and the most input of one request, on which a rate can depend."""

    @property
    def has_other_units(self) -> bool:
        """Whether anything but text tokens was billed."""
        return bool(self.units or self.web_searches or self.input_audio or self.output_audio)

    def other_units(self) -> dict[str, float]:
        named = {"input_audio_tokens": self.input_audio, "output_audio_tokens": self.output_audio}
        counts = {**named, "web_searches": self.web_searches, **(self.units or {})}
        return {unit: count for unit, count in counts.items() if count}

    def add_unit(self, unit: str, count: float = 1) -> None:
        if count:
            units = self.units or {}
            self.units = {**units, unit: units.get(unit, 0) + count}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A report that was pickled by an earlier release lacks the later fields."""
        for name, value in {"units": None, "input_range": None, **state[1]}.items():
            setattr(self, name, value)

    def __post_init__(self) -> None:
        # Servers do report details that exceed their totals. The totals are trusted.
        if self.cache_read or self.cache_write or self.input_audio:
            self.cache_read = min(self.cache_read, self.input)
            self.cache_write = min(self.cache_write, self.input - self.cache_read)
            self.input_audio = min(self.input_audio, self.input - self.cache_read - self.cache_write)
        if self.cache_write_1h or self.reasoning or self.output_audio:
            self.cache_write_1h = min(self.cache_write_1h, self.cache_write)
            self.reasoning = min(self.reasoning, self.output)
            self.output_audio = min(self.output_audio, self.output - self.reasoning)


class Plan(NamedTuple):
    """What a request that is not one prompt, such as a batch or speech, is expected to use of one model."""

    usage: Usage
    open_replies: int = 0  # how many replies have no small cap on their output, and so are not in `usage`


@dataclass(slots=True)
class ToolRequest:
    """A tool call that a reply asks for."""

    id: str | None
    name: str
    arguments: object = ""  # `None` if we have not seen them
    alias: str | None = None  # what its answer is known by, if that does not repeat the id


Answers = Mapping[str, bool]
"""The ids or aliases of the tool calls that a request answers, and whether each answer is an error."""


class Prompt(NamedTuple):
    """The caller's own objects. They are read only for an estimate, a resend or content capture."""

    messages: object = None
    system: object = None
    tools: object = None


class Endpoint(NamedTuple):
    """Where a call goes."""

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
    answers_in: Callable[[object], Answers] = lambda messages: {}  # Only a call inside a turn is asked.
    max_output: int | None = None
    choices: int = 1
    temperature: float | None = None
    top_p: float | None = None
    tier: str | None = None
    offers_tools: bool = False
    forces_tool: bool = False
    continues: bool = False  # the server holds the history, so the prompt is only what is new
    keys: Mapping[str, Any] | None = None
    wanted_finish: str | None = None  # a finish reason that is a normal end for this request alone
    route: str | None = None  # its path without ids, if it may turn out to be unmetered
    seed: int | None = None
    output_type: str | None = None  # `text`, `json`, `image` or `speech`, if it asks for one
    search_unit: str | None = None  # the unit of a search tool that it offers, if the list lacks that tool's fee
    plans: Callable[[], Sequence[Plan]] | None = None  # It is asked only when they are needed.
    timeout: object = None  # the client's, as that takes it


@dataclass(slots=True)
class Reply:
    """What a response has said so far."""

    id: str | None = None
    model: str | None = None
    tier: str | None = None
    speed: str | None = None
    region: str | None = None
    stated_cost: int | None = None  # of the whole call, by a gateway or the provider
    usage: Sequence[Usage] = ()
    final_usage: bool = False  # false for a count that a stream would have gone on to raise
    complete: bool = False
    queued: bool = False  # a background response that is still to run
    retrievable: bool = False  # its usage can be seen again under its id, by any process
    error: str | None = None  # a failure that came as a value
    finish_reasons: list[str] = field(default_factory=list)
    hints: tuple[str, ...] = ()  # further words for how it ended, such as a refusal that has a field of its own
    tool_requests: list[ToolRequest] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    dropped_tokens: float = 0  # the rough size of text that was too long to keep
    replayed: bool = False  # a gateway answered from its cache, and asked no provider
    sources: int | None = None  # how many its searches found, in a format that lists them
    audio_seconds: float = 0  # of the input by our own measure, to estimate a transcription that reports no usage

    @property
    def has_output(self) -> bool:
        """Whether the model was seen to write anything."""
        return bool(self.tool_requests) or any(self.text) or any(self.thinking)

    def hint(self, word: object) -> None:
        if isinstance(word, str) and word not in self.hints:
            self.hints += (word,)


ReplySource = Callable[[], Reply]
