"""Estimates token counts with no tokenizer: a text's rough size, corrected by the usage that its turn has reported."""

from typing import NamedTuple

from . import prompts
from .facts import Reply, Request, Usage
from .prompts import MESSAGE_TOKENS, PromptSize

MAX_MODELS = 64

# One reply does not show how short the next reply to the same prompt can be.
_MIN_REPEATS = 2

# This many tokens of evidence move the estimate halfway from the rough size to the provider's count.
_PRIOR_TOKENS = 16

# No tokenizer, with any preamble of the provider's, counts more than a text's size times the factor plus the extra.
_MAX_TOKEN_FACTOR = 4
_MAX_EXTRA_TOKENS = 1500


def output_tokens(reply: Reply) -> int:
    """Estimate how many tokens the model wrote in a reply, from its text, thinking and tool calls."""
    tool_call_size = sum(MESSAGE_TOKENS + prompts.size([call.name, call.arguments]) for call in reply.tool_requests)
    text_size = prompts.text_size("".join(reply.text + reply.thinking))
    return round(text_size + tool_call_size + reply.dropped_tokens)


class _LastCall(NamedTuple):
    """A turn's latest call to one model, and what the provider counted for it."""

    prompt: PromptSize
    input: int
    output: int
    cached: int  # the input tokens that were read from the cache or written to it
    searched: bool  # whether the provider ran tools of its own, whose results it counted as input
    grown_size: float  # how much the prompt has grown over all the calls so far, by our rough size
    grown_tokens: float  # the same growth, by the provider's count
    answers: int  # how many times in a row this very prompt has been answered
    shortest_answer: int  # the output tokens of the shortest of those answers

    @property
    def has_unseen_input(self) -> bool:
        """Whether the provider counted more than the text that we saw, such as a file's pages."""
        return self.searched or self.prompt.media > 0 or not _is_plausible(self.prompt.size, self.input)


class Estimator:
    """Estimates a turn's next call from its earlier calls.

    A loop's next prompt is its last prompt, whose count the provider has reported, and a little more.
    """

    def __init__(self) -> None:
        self._last_calls: dict[tuple[str | None, bool], _LastCall] = {}  # by `_key_of`

    def input_tokens(self, request: Request, prompt: PromptSize, counted_before: int | None = None) -> int:
        """Estimate how many input tokens the provider will count for a request.

        `counted_before` is the provider's count for the same prompt outside this turn, if that is known.
        """
        size = prompt.size
        last = self._last_calls.get(_key_of(request))
        if last is None and request.offers_tools:
            # The loop has fallen back on another model, or a framework and its client name the model differently.
            last = self._last_call_with_tools()
        if last is None:
            return counted_before or max(1, round(size))

        tokens_per_size = (last.grown_tokens + _PRIOR_TOKENS) / (last.grown_size + _PRIOR_TOKENS)
        if request.continues:
            return round(last.input + last.output + size * tokens_per_size)

        if last.has_unseen_input and (last.searched or not _starts_with(request, last.prompt)):
            # The last count includes input that this prompt no longer has.
            tokens = size * tokens_per_size
        elif size < last.prompt.size:
            tokens = size * last.input / last.prompt.size
        else:
            tokens = last.input + (size - last.prompt.size) * tokens_per_size
        return max(1, round(tokens))

    def cached_tokens(self, request: Request, prompt: PromptSize) -> int:
        """Return how many tokens the last reply showed to be in the cache, or 0 if this is a different prompt."""
        last = self._last_calls.get(_key_of(request))
        if last is None or not last.cached:
            return 0

        if last.prompt.long_texts and not request.continues:
            longest_text = last.prompt.long_texts[0]
            if longest_text not in prompt.long_texts:
                return 0
        return last.cached

    def least_output(self, request: Request, prompt: PromptSize) -> int:
        """Return the shortest reply to this very prompt, if the turn is sending it over and over, or else 0."""
        last = self._last_calls.get(_key_of(request))
        if last is None or last.answers < _MIN_REPEATS or last.prompt != prompt or request.continues:
            return 0
        return last.shortest_answer

    def learn(self, request: Request, prompt: PromptSize, usage: Usage) -> None:
        """Remember the usage that the provider reported for a request."""
        key = _key_of(request)
        last = self._last_calls.get(key)
        if last is None and len(self._last_calls) >= MAX_MODELS:
            return

        units = usage.units or {}
        searched = bool(usage.web_searches or units.get("storage_searches"))

        grown_size = 0.0
        grown_tokens = 0.0
        if last is not None:
            grown_size = last.grown_size
            grown_tokens = last.grown_tokens
            added_size = prompt.size - last.prompt.size
            added_tokens = usage.input - last.input
            added_only_text = prompt.media == last.prompt.media and not searched and not request.continues
            if added_size > 0 and added_tokens > 0 and added_only_text and _is_plausible(added_size, added_tokens):
                grown_size += added_size
                grown_tokens += added_tokens

        answers = 1
        shortest_answer = usage.output // request.choices
        if last is not None and last.prompt == prompt:
            answers += last.answers
            shortest_answer = min(shortest_answer, last.shortest_answer)

        cached = usage.cache_read + usage.cache_write
        self._last_calls[key] = _LastCall(
            prompt, usage.input, usage.output, cached, searched, grown_size, grown_tokens, answers, shortest_answer
        )

    def _last_call_with_tools(self) -> _LastCall | None:
        for (_, offered_tools), call in list(self._last_calls.items()):
            if offered_tools:
                return call
        return None


def _is_plausible(size: float, tokens: int) -> bool:
    """Return whether text of this rough size could alone be counted as this many tokens."""
    return tokens <= size * _MAX_TOKEN_FACTOR + _MAX_EXTRA_TOKENS


def _starts_with(request: Request, earlier: PromptSize) -> bool:
    """Return whether the request's messages begin with those of the earlier prompt."""
    first_messages = prompts.messages_of(request.prompt)[: earlier.messages]
    return prompts.digest(first_messages) == earlier.digest


def _key_of(request: Request) -> tuple[str | None, bool]:
    """Return a key that keeps a loop's calls, which offer tools, apart from side calls to the same model."""
    return request.model, request.offers_tools
