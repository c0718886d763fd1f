"""Reads from a loop's requests and replies whether it has finished, has given up, or is still at work."""

from collections.abc import Iterator
from typing import NamedTuple

from .._core import last_tools, prompts
from .._core.facts import Prompt
from .._core.outcome import ASKED_TO_FINISH, COMPLETED, UNANSWERED, Ending
from .._operations.model_call import ModelCall
from .._operations.turn import Turn
from .._otel import content

# LiteLLM offers this in place of no tools, to providers that refuse a history of tool calls without any.
_PLACEHOLDER_TOOL = "dummy_tool"
_MAX_TOKENS_OF_NOTHING = 3  # Providers bill the marks around an empty reply.


class Course(NamedTuple):
    """How one loop has gone so far. A turn can hold several loops, one after another or side by side."""

    rounds: int = 0  # the replies in which the model chose to use tools
    is_done: bool = False  # whether the latest such reply asked for a finishing tool or a handoff
    is_nudged: bool = False  # whether the app has put words of its own after the latest answers

    def after(self, call: ModelCall) -> "Course":
        """Return the course with the loop's next call, which has ended."""
        request = call.request
        is_nudged = self.rounds > 0 and prompts.ends_with_a_question(request.prompt)
        if not call.reply.tool_requests or call.ending != COMPLETED:
            return self._replace(is_nudged=is_nudged)

        # Tools that the app dictates one by one are a script, and those that the server holds cannot be seen to go.
        is_models_choice = request.offers_tools and not _dictates_a_tool(call)
        names = [asked.name for asked in call.reply.tool_requests]
        is_done = any(_is_finishing(name, call) or last_tools.is_handoff(name) for name in names)
        return Course(self.rounds + is_models_choice, is_done, is_nudged)

    def tell_turn(self, turn: Turn, call: ModelCall) -> None:
        """Tell the turn if the loop's next call gives up, or takes up work again after that."""
        is_past_the_plan = self.rounds > call.runtime.settings.planned_rounds and not self.is_done
        if is_past_the_plan and not _leaves_tools_to_work_with(call):
            turn.note_giving_up(self.rounds)
        elif turn.gave_up_after and _leaves_tools_to_work_with(call):
            turn.note_giving_up(0)

    def ending_if_unanswered(self, call: ModelCall) -> Ending:
        """Return how the loop has ended if nobody answers the tool calls in this call's reply.

        That is `ASKED_TO_FINISH`, `COMPLETED` for structured output, or `UNANSWERED`.
        """
        asks_to_finish = any(_is_finishing(asked.name, call) for asked in call.reply.tool_requests)
        if asks_to_finish and call.ending == COMPLETED:
            return ASKED_TO_FINISH
        if not call.request.forces_tool:
            return UNANSWERED

        # A loop that forces some tool at every step was cut short, if it has a finishing tool that it never came to.
        if self.rounds and any(_is_finishing(name, call) for name in _callable_tools(call)):
            return UNANSWERED
        return COMPLETED


NEW_COURSE = Course()


def lacks_a_real_answer(turn: Turn, call: ModelCall) -> bool:
    """Return whether a reply was cut off, was empty, or came after the tools were taken away. Loops go on from such."""
    if call.ending and call.ending.reason == "output_truncated":
        return True
    if call.reply.tool_requests:
        return False
    return turn.gave_up_after > 0 or _is_empty(call)


def _is_empty(call: ModelCall) -> bool:
    if any(part.strip() for part in call.reply.text):
        return False
    # The text in the middle of a stream is skipped, so only the usage shows that there was none.
    written = sum(usage.output - usage.reasoning for usage in call.reply.usage)
    return not call.request.stream or written <= _MAX_TOKENS_OF_NOTHING


def _is_finishing(name: str, call: ModelCall) -> bool:
    return last_tools.is_finishing(name, call.runtime.settings.final_tools)


def _dictates_a_tool(call: ModelCall) -> bool:
    allowed = call.request.allowed_tools
    return call.request.forces_tool and allowed is not None and len(allowed) == 1


def _leaves_tools_to_work_with(call: ModelCall) -> bool:
    """Return whether a request lets the model go on working, and does not only ask for its answer."""
    request = call.request
    if request.has_stored_tools and request.allowed_tools is None:
        return True
    if _dictates_a_tool(call):
        return False
    return any(name != _PLACEHOLDER_TOOL and not _is_finishing(name, call) for name in _callable_tools(call))


def _callable_tools(call: ModelCall) -> Iterator[str]:
    """Yield the names of the tools that a request lets the model call. A definition is read only when it is reached."""
    request = call.request
    tools = request.prompt.tools
    if request.allowed_tools is not None:
        yield from request.allowed_tools
    elif isinstance(tools, list | tuple):
        for tool in tools:
            yield from content.tool_names(Prompt(tools=[tool]))
    elif request.offers_tools:
        yield ""  # The tools are in a form that reading could use up.
