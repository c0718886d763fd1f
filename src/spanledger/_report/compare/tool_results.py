"""Estimates how many tokens of each prompt are the results of each tool.

Traces do not hold a result's size. But a prompt is the one before it, the reply to that, and the results of the tools
that ran in between. Tools that ran in one round share its growth equally.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from ..main_calls import main_calls, main_model
from ..span import Span

TokensByTool = dict[str, int]

_PROMPTS_KEPT = 2  # for each model, so that one short call in between, as for a title, does not break a conversation


class _Prompt(NamedTuple):
    """A prompt that a later call may continue."""

    input_tokens: int
    output_tokens: int
    tools_before: int  # how many of the turn's tool calls came before it
    results: TokensByTool


def results_in_prompts(turn: Span) -> Iterator[tuple[Span, TokensByTool]]:
    """Yield each of a turn's own calls whose prompt has results of the turn's tools, with their tokens by tool."""
    tool_names: list[str] = []
    recent_by_model: defaultdict[str | None, deque[_Prompt]] = defaultdict(lambda: deque(maxlen=_PROMPTS_KEPT))
    for call, tools in main_calls(turn):
        spend = call.own_spend
        recent = recent_by_model[main_model(call)]
        no_longer = [prompt for prompt in recent if prompt.input_tokens <= spend.all_input]

        results: TokensByTool = {}
        if no_longer:
            previous = max(no_longer, key=lambda prompt: (prompt.input_tokens, prompt.tools_before))
            results = dict(previous.results)
            growth = max(spend.all_input - previous.input_tokens - previous.output_tokens, 0)
            new_tools = tool_names[previous.tools_before :]
            for name in new_tools:
                results[name] = results.get(name, 0) + growth // len(new_tools)
        if results:
            yield call, results

        recent.append(_Prompt(spend.all_input, spend.all_output, len(tool_names), results))
        tool_names += [tool.tool or "" for tool in tools]
