"""Traces the agents, teams and tools of AutoGen's AgentChat."""

import re
from typing import Any

from ..._core.outcome import SUSPENDED, cancelled
from ..._patching import Arguments, Keywords, Table, argument, async_generator, coroutine
from ..._recorder import RunHandle, ToolHandle
from .internals import AUTOGEN, AUTOGEN_CORE, MAX_TOOL_ITERATIONS
from .packages import NO_TOOLS
from .tools import begin_tool_call

# A team says why it stopped only in words. If several conditions are met at once, it joins their reasons.
_GOAL_REASON = re.compile(r"' (mentioned|answered|was executed)|message received|condition met")
_LIMIT_REASON = re.compile(r"Maximum number of \w+ (\d+) reached|Token usage limit|Timeout of|Max rounds reached")


class _AutoGenAgentRun(RunHandle):
    """A run in which one agent answers a task, or its team's messages."""

    def returned(self, result: Any) -> None:
        self.yielded(result)

    def yielded(self, item: Any) -> bool:
        item_class = type(item).__name__
        if item_class == "Response":
            inner_messages = item.inner_messages or ()
            self._check_limit([*inner_messages, item.chat_message])
            return True
        if item_class == "TaskResult":
            self._check_limit(item.messages)
            return True
        return False

    def _check_limit(self, messages: list[Any]) -> None:
        """Report a limit if the run's messages show that the agent used all of its `max_tool_iterations`."""
        agent = self.runner
        message_types = [message.type for message in messages if message.source == agent.name]
        rounds = message_types.count("ToolCallExecutionEvent")
        if rounds <= 1 or message_types[-1] == "HandoffMessage":
            return
        if self.is_member:  # A team calls its member again, so the limit ends only the member's part.
            return
        if _is_assistant(agent) and rounds == MAX_TOOL_ITERATIONS.read(agent):
            self.hit_limit(rounds, rounds)


class _AutoGenTeamRun(RunHandle):
    """A run of a group chat, up to its termination condition."""

    def yielded(self, item: Any) -> bool:
        if type(item).__name__ != "TaskResult":
            return False
        self._read_stop_reason(item.stop_reason or "")
        return True

    def _read_stop_reason(self, reason: str) -> None:
        limit_match = _LIMIT_REASON.search(reason)
        if reason.startswith("Handoff to ") or ", Handoff to " in reason:  # The handoff is to someone outside the team.
            self.ending = SUSPENDED
        elif "External termination requested" in reason:
            self.ending = cancelled("external_termination")
        elif limit_match and not _GOAL_REASON.search(reason):
            limit = int(limit_match[1]) if limit_match[1] else None
            self.hit_limit(limit, limit)


def _is_assistant(agent: object) -> bool:
    return any(base.__name__ == "AssistantAgent" for base in type(agent).__mro__)


def _begin_agent(agent: Any, args: Arguments, kwargs: Keywords) -> _AutoGenAgentRun | None:
    if RunHandle.is_running(agent):
        return None
    return _AutoGenAgentRun(agent, agent.name)


def _begin_team(team: Any, args: Arguments, kwargs: Keywords) -> _AutoGenTeamRun:
    return _AutoGenTeamRun(team, getattr(team, "name", None), team=True)


def _begin_tool(tool: Any, args: Arguments, kwargs: Keywords) -> ToolHandle | None:
    arguments = argument(args, kwargs, 0, "args")
    call_id = argument(args, kwargs, 2, "call_id")
    return begin_tool_call(ToolHandle, tool.name, call_id, arguments)


_AGENT_STREAMS = "BaseChatAgent.run_stream BaseChatAgent.on_messages_stream AssistantAgent.on_messages_stream"

PATCHES: Table = {
    AUTOGEN.target("autogen_agentchat.agents", "BaseChatAgent.run"): coroutine(_begin_agent),
    AUTOGEN.target("autogen_agentchat.agents", _AGENT_STREAMS): async_generator(_begin_agent),
    AUTOGEN.target("autogen_agentchat.teams", "BaseGroupChat.run_stream"): async_generator(_begin_team),
    # We wrap the tools and not the workbench that calls them, as an agent waits for ever on a workbench that raises.
    AUTOGEN_CORE.target("autogen_core.tools", "BaseTool.run_json", NO_TOOLS): coroutine(_begin_tool),
    AUTOGEN_CORE.target("autogen_core.tools", "BaseStreamTool.run_json_stream", NO_TOOLS): async_generator(_begin_tool),
}
