"""Traces the runs and tools of Hermes Agent, and keeps its recovery from errors away from refusals.

Hermes returns a provider's error as a result with `failed` set, beside the history so far. A refusal goes the same way.
"""

import json
import sys
from typing import Any

from ..._core.errors import STOPPED
from ..._core.outcome import Ending, cancelled, failed, incomplete
from ..._patching import Arguments, Keywords, Table, argument, function
from ..._recorder import RunHandle, ToolHandle, Withholding, is_refusal
from ..._support import contained
from ..formats.json_values import as_dict, count, parse
from .internals import HERMES, HERMES_SUMMARY_QUOTA_ERROR, HERMES_WRITE_ORIGIN
from .packages import NO_TOOLS, REFUSAL_SHOWN
from .runs import side_work_in
from .tools import begin_tool_call

# These are values of a result's `turn_exit_reason`. It is `unknown` if the loop has simply run out of iterations.
_LIMIT_REASONS = ("max_iterations_reached", "budget_exhausted", "unknown")
_ERROR_REASONS = ("local_processing_error", "error_near_max_iterations", "all_retries_exhausted_no_response")
_NO_ANSWER_REASONS = ("empty_response_exhausted", "partial_stream_recovery")

_REFUSAL_RETRIED = "it waits and tries again after a refusal"
_CHECKING_ERROR = contained("tell a refusal from an error")


class _HermesRun(RunHandle):
    """An agent's work on one message, from the library, a command, the gateway or a schedule."""

    def returned(self, result: object) -> None:
        """Read the result. Its `completed` does not suffice, as Hermes sets that for any run with a text to show."""
        fields = as_dict(result)
        # The brackets after a reason may quote an exception.
        reason, _, _ = str(fields.get("turn_exit_reason")).partition("(")

        if fields.get("interrupted"):
            self.ending = cancelled("agent_interrupted")
        elif fields.get("failed"):
            self.ending = failed("agent_failed", "provider")
        elif reason in _ERROR_REASONS:
            self.ending = failed(reason, "app")
        elif reason in _LIMIT_REASONS:
            iterations = count(fields.get("api_calls"))
            self.hit_limit(iterations, iterations)
        elif reason == "guardrail_halt":
            repeats = count(as_dict(fields.get("guardrail")).get("count"))
            self.hit_limit(repeats, repeats, "tool_repeats")
        elif reason in _NO_ANSWER_REASONS or not fields.get("completed"):
            self.ending = incomplete("stopped_early")

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        agent = self.runner  # It is None if the run has ended already.
        # Hermes can leave the model to the `codex` or the `copilot` program, also as a fallback in the middle of a run.
        if agent is not None and (agent.api_mode == "codex_app_server" or agent.provider == "copilot-acp"):
            self.handed_elsewhere()
        super().end(error, ending)


class _HermesTool(ToolHandle):
    """A call of a tool, whose result is JSON text with an `error` field if the tool has failed."""

    def returned(self, value: Any) -> None:
        fields = parse(value) if isinstance(value, str) else None
        super().returned(fields if isinstance(fields, dict) else value)


def _name_of(agent: Any) -> str:
    """Return a name for an agent. Hermes has none, so it is the agent's job, or else the app's own subclass."""
    if agent.platform in ("subagent", "curator"):
        return f"hermes {agent.platform}"
    if HERMES_WRITE_ORIGIN.read(agent) == "background_review":
        return "hermes review"
    class_name = type(agent).__name__
    return "hermes" if class_name == "AIAgent" else class_name


def _conversation_of(agent: Any) -> object:
    """Return the id of the conversation's first session, since compression can give the agent a new one."""
    tags = sys.modules.get("agent.portal_tags")
    first_session = tags.get_conversation_context() if tags else None
    return first_session or agent.session_id


def _begin_run(_: Any, args: Arguments, kwargs: Keywords) -> _HermesRun:
    agent = argument(args, kwargs, 0, "agent")
    return _HermesRun(agent, _name_of(agent), conversation=_conversation_of(agent))


_run_wrapper = function(_begin_run)


def _run(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Trace a run. A sub-agent's result is for a model, which may read it after the run that delegated has ended."""
    agent = argument(args, kwargs, 0, "agent")
    if getattr(agent, "platform", None) != "subagent":
        return _run_wrapper(wrapped, instance, args, kwargs)
    with Withholding():
        return _run_wrapper(wrapped, instance, args, kwargs)


# The calls that follow the loop, such as the summary, are side calls. Their errors would go into the history.
_begin_finalizing = side_work_in(_HermesRun)


def _begin_tool(_: Any, args: Arguments, kwargs: Keywords) -> _HermesTool | None:
    name = argument(args, kwargs, 0, "tool_name")
    arguments = argument(args, kwargs, 1, "args")
    call_id = kwargs.get("tool_call_id") or None  # It is empty for a tool that the model's own script calls.
    return begin_tool_call(_HermesTool, name, call_id, arguments)


_tool_wrapper = function(_begin_tool)


def _run_tool(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run a tool, and turn a refusal into its result. An exception would skip the reply's other tools."""
    try:
        return _tool_wrapper(wrapped, instance, args, kwargs)
    except Exception as error:
        if is_refusal(error):
            return json.dumps({"error": STOPPED})
        raise


def _classify_error(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Classify a refusal as final. By its words Hermes would back off, compress the history or set the key aside."""
    with _CHECKING_ERROR:
        error = argument(args, kwargs, 0, "error")
        if is_refusal(error):
            classifier = sys.modules["agent.error_classifier"]
            return classifier.ClassifiedError(classifier.FailoverReason.unknown, message=str(error), retryable=False)
    return wrapped(*args, **kwargs)


def _activate_fallback(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Switch to no other model once the whole turn is refused, as the agent would still be on it in the next turn."""
    with _CHECKING_ERROR:
        run = _HermesRun.current()
        if run is not None and run.is_refused:
            return False
    return wrapped(*args, **kwargs)


def _is_quota_error(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Count a refused summary as a spent quota, after which Hermes keeps the messages that it meant to compress."""
    with _CHECKING_ERROR:
        if is_refusal(argument(args, kwargs, 0, "exc")):
            return True
    return wrapped(*args, **kwargs)


# `AIAgent.run_conversation` only forwards to the function that we wrap. The class is out of our reach where its module
# is run as a script.
PATCHES: Table = {
    HERMES.target("agent.conversation_loop", "run_conversation"): _run,
    HERMES.target("agent.conversation_loop", "classify_api_error", _REFUSAL_RETRIED): _classify_error,
    HERMES.target("agent.chat_completion_helpers", "try_activate_fallback", _REFUSAL_RETRIED): _activate_fallback,
    HERMES.target("agent.turn_finalizer", "finalize_turn", REFUSAL_SHOWN): function(_begin_finalizing),
    HERMES.target("hermes_cli.middleware", "run_tool_execution_middleware", NO_TOOLS): _run_tool,
    HERMES_SUMMARY_QUOTA_ERROR: _is_quota_error,
}
