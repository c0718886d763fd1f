"""Token estimates that need no tokenizer: a rough size, corrected by the usage that a turn has reported."""

from typing import NamedTuple

from . import prompts
from .facts import Reply, Request, Usage
from .prompts import MESSAGE_TOKENS, Measure

MAX_MODELS = 64
_REPEATS = 2  # One reply does not show how short the next to the same prompt can be.
_PRIOR_TOKENS = 16  # how much evidence it takes to move halfway from the rough size
# No tokenizer and no preamble of the provider's makes more of a text than this many times its size, and this many more.
_MOST_TIMES, _MOST_ADDED = 4, 1500


def output_tokens(reply: Reply) -> int:
    calls = sum(MESSAGE_TOKENS + prompts.size([call.name, call.arguments]) for call in reply.tool_requests)
    return round(prompts.text_size("".join(reply.text + reply.thinking)) + calls + reply.dropped_tokens)


class _Seen(NamedTuple):
    """A turn's latest call to one model, and what the provider counted for it."""

    prompt: Measure
    input: int
    output: int
    cached: int  # of the input: what was read from the cache or written to it
    searched: bool  # the provider ran tools of its own, whose results it counted as input
    grown_size: float  # how the prompt has grown from call to call, by size and by the provider's count
    grown_tokens: float
    answers: int  # how many times in a row this very prompt has been answered
    shortest_answer: int

    @property
    def enlarged(self) -> bool:
        """Whether the provider counted more than the text that we saw, such as a file's pages."""
        return self.searched or self.prompt.media > 0 or not _plausible(self.prompt.size, self.input)


class Estimator:
    """A turn's memory of its calls. A loop's next prompt is its last one, whose count is known, and a little more."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str | None, bool], _Seen] = {}

    def input_tokens(self, request: Request, prompt: Measure) -> int:
        seen, size = self._seen.get(_thread_of(request)), prompt.size
        if seen is None and request.offers_tools:
            # The loop has fallen back on another model, or a framework and its client name the model differently.
            seen = next((other for (_, loops), other in list(self._seen.items()) if loops), None)
        if seen is None:
            return max(1, round(size))
        rate = (seen.grown_tokens + _PRIOR_TOKENS) / (seen.grown_size + _PRIOR_TOKENS)
        if request.continues:
            return round(seen.input + seen.output + size * rate)
        if seen.enlarged and (seen.searched or not _extends(request, seen.prompt)):
            return max(1, round(size * rate))
        if size < seen.prompt.size:
            return max(1, round(size * seen.input / seen.prompt.size))
        return max(1, round(seen.input + (size - seen.prompt.size) * rate))

    def cached_tokens(self, request: Request, prompt: Measure) -> int:
        """Return how much of the prompt the last reply showed to be in the cache, unless this is another prompt."""
        seen = self._seen.get(_thread_of(request))
        if seen is None or not seen.cached:
            return 0
        longest = seen.prompt.long_texts[:1]
        is_another = bool(longest) and longest[0] not in prompt.long_texts and not request.continues
        return 0 if is_another else seen.cached

    def least_output(self, request: Request, prompt: Measure) -> int:
        """Return the shortest reply to this very prompt, if the turn is sending it over and over. Otherwise 0."""
        seen = self._seen.get(_thread_of(request))
        if seen is None or seen.answers < _REPEATS or seen.prompt != prompt or request.continues:
            return 0
        return seen.shortest_answer

    def learn(self, request: Request, prompt: Measure, usage: Usage) -> None:
        thread = _thread_of(request)
        seen = self._seen.get(thread)
        if seen is None and len(self._seen) >= MAX_MODELS:
            return
        grown, searched = (0.0, 0.0), bool(usage.web_searches or (usage.units or {}).get("storage_searches"))
        if seen is not None:
            grown = (seen.grown_size, seen.grown_tokens)
            size, tokens = prompt.size - seen.prompt.size, usage.input - seen.input
            only_text = prompt.media == seen.prompt.media and not (searched or request.continues)
            if size > 0 and tokens > 0 and only_text and _plausible(size, tokens):
                grown = (grown[0] + size, grown[1] + tokens)
        cached = usage.cache_read + usage.cache_write
        answers = 1
        shortest = usage.output // request.choices
        if seen is not None and seen.prompt == prompt:
            answers += seen.answers
            shortest = min(shortest, seen.shortest_answer)
        self._seen[thread] = _Seen(prompt, usage.input, usage.output, cached, searched, *grown, answers, shortest)


def _plausible(size: float, tokens: int) -> bool:
    return tokens <= size * _MOST_TIMES + _MOST_ADDED


def _extends(request: Request, earlier: Measure) -> bool:
    """Whether the earlier prompt is still at the start of this one."""
    return prompts.digest(prompts.messages_of(request.prompt)[: earlier.messages]) == earlier.digest


def _thread_of(request: Request) -> tuple[str | None, bool]:
    """Keeps a loop's calls apart from side calls to the same model."""
    return request.model, request.offers_tools
