"""AutoGen's AgentChat."""

import re
from typing import Any

from ..._core.outcome import SUSPENDED, cancelled
from ..._patching import Arguments, Keywords, Table, argument
from ..._patching.wrappers import async_generator, coroutine
from ..._recorder import RunHandle
from .internals import AUTOGEN, AUTOGEN_CORE, MAX_TOOL_ITERATIONS
from .runs import NO_TOOLS, tool_call

# A team says why it stopped only in words. Those of conditions that are met at once are joined.
_GOAL = re.compile(r"' (mentioned|answered|was executed)|message received|condition met")
_LIMIT = re.compile(r"Maximum number of \w+ (\d+) reached|Token usage limit|Timeout of|Max rounds reached")


class _AgentRun(RunHandle):
    """One agent's answer to a task or to a team's messages."""

    def returned(self, result: Any) -> None:
        self.yielded(result)

    def yielded(self, item: Any) -> bool:
        if type(item).__name__ == "Response":
            self._check_limit([*(item.inner_messages or ()), item.chat_message])
        elif type(item).__name__ == "TaskResult":
            self._check_limit(item.messages)
        else:
            return False
        return True

    def _check_limit(self, messages: list[Any]) -> None:
        """A team's member is called again, so its limit only ends its part."""
        agent, kinds = self.runner, [message.type for message in messages if message.source == self.runner.name]
        rounds = kinds.count("ToolCallExecutionEvent")
        may_be_cut = rounds > 1 and kinds[-1] != "HandoffMessage" and not self.is_member and _is_assistant(agent)
        if may_be_cut and rounds == MAX_TOOL_ITERATIONS.read(agent):
            self.hit_limit(rounds, rounds)


class _TeamRun(RunHandle):
    """A group chat, up to its termination condition."""

    def yielded(self, item: Any) -> bool:
        if type(item).__name__ != "TaskResult":
            return False
        reason = item.stop_reason or ""
        if reason.startswith("Handoff to ") or ", Handoff to " in reason:  # to someone outside the team
            self.ending = SUSPENDED
        elif "External termination requested" in reason:
            self.ending = cancelled("external_termination")
        elif (limit := _LIMIT.search(reason)) and not _GOAL.search(reason):
            most = int(limit[1]) if limit[1] else None
            self.hit_limit(most, most)
        return True


def _is_assistant(agent: object) -> bool:
    return any(kind.__name__ == "AssistantAgent" for kind in type(agent).__mro__)


def _agent(agent: Any, args: Arguments, kwargs: Keywords) -> _AgentRun | None:
    return None if _AgentRun.is_running(agent) else _AgentRun(agent, agent.name)


def _team(team: Any, args: Arguments, kwargs: Keywords) -> _TeamRun:
    return _TeamRun(team, getattr(team, "name", None), team=True)


def _tool(tool: Any, args: Arguments, kwargs: Keywords) -> Any:
    return tool_call(tool.name, argument(args, kwargs, 2, "call_id"), argument(args, kwargs, 0, "args"))


_STREAMS = "BaseChatAgent.run_stream BaseChatAgent.on_messages_stream AssistantAgent.on_messages_stream"
PATCHES: Table = {
    AUTOGEN.target("autogen_agentchat.agents", "BaseChatAgent.run"): coroutine(_agent),
    AUTOGEN.target("autogen_agentchat.agents", _STREAMS): async_generator(_agent),
    AUTOGEN.target("autogen_agentchat.teams", "BaseGroupChat.run_stream"): async_generator(_team),
    # Not the workbench above these: an agent waits for ever on one that raises.
    AUTOGEN_CORE.target("autogen_core.tools", "BaseTool.run_json", NO_TOOLS): coroutine(_tool),
    AUTOGEN_CORE.target("autogen_core.tools", "BaseStreamTool.run_json_stream", NO_TOOLS): async_generator(_tool),
}
