"""Traces the runs and tool calls of agent frameworks, with one module or package for each framework.

A framework's model calls need no code here, as the patches on the clients and transports below it see them. Its module
adds what those patches cannot know: where a run begins and ends, how it ended, and when a tool runs.

To add a framework:

1. Name its distribution in `internals.py`, as in `ACME = Package("acme-agents")`. Any private name of the framework's
   that you use goes there too, with the reason why no public one will do.
2. Write a module with a `PATCHES` table, which maps each of the framework's functions to a wrapper. The builders of
   wrappers, and what they do with a handle, are described in `_patching/wrappers.py`.
3. Add the module to `FRAMEWORKS` below.
4. Add the name that the framework is imported by to `PACKAGES` in `_launch/bootstrap/_spanledger_autostart.py`.
5. Add `tests/frameworks/test_acme.py` with a class that inherits `Contract`. The file's first line lists the packages
   to install, as in `# needs: acme-agents`.

This would be a whole module:

    class _AcmeRun(RunHandle):
        def returned(self, result):
            if result.stop_reason == "max_steps":
                self.hit_limit(result.steps, self.runner.max_steps)
            elif result.stop_reason == "needs_approval":
                self.ending = SUSPENDED

    def _begin_run(agent, args, kwargs):
        return _AcmeRun(agent, agent.name)

    def _begin_tool(tool, args, kwargs):
        call = argument(args, kwargs, 0, "call")
        return begin_tool_call(ToolHandle, tool.name, call.id, call.arguments)

    PATCHES: Table = {
        ACME.target("acme.agent", "Agent.run Agent.arun"): calls(_begin_run),
        ACME.target("acme.tools", "Tool.execute", NO_TOOLS): function(_begin_tool),
    }

A module never imports its framework, which may not be installed. It knows the framework's classes by their names, and
takes anything else that it needs from `sys.modules`. `smolagents.py` is a short real example.

| If the framework | Use |
|---|---|
| Has an entry point that calls another | `RunHandle.is_running`, to begin no second run |
| Says in its result how a run ended | `RowRun` in `runs.py`, with the patterns of an `[[agent]]` table |
| Starts a task for a run, and returns at once | `BackgroundRun` in `runs.py` |
| Calls a model for a score, a memory or a summary | `side_work_in` in `runs.py` |
| Has tools that override a base class's method | `wrap_overrides` in `tools.py` |
| Shows that it has hit a limit only by a call that it makes | `before` in `_patching/wrappers.py` |
| Cancels the other tools when one raises | `raise_refusal_last` in `refusals.py` |
"""

from ..._patching import Patches
from . import (
    agent_framework,
    agno,
    anthropic_runner,
    autogen,
    crewai,
    dspy,
    google_adk,
    haystack,
    hermes,
    inspect_ai,
    llama_index,
    openai_agents,
    pydantic_ai,
    smolagents,
    strands,
    tools,
)

FRAMEWORKS = (
    agent_framework,
    agno,
    anthropic_runner,
    autogen,
    crewai,
    dspy,
    google_adk,
    haystack,
    hermes,
    inspect_ai,
    llama_index,
    openai_agents,
    pydantic_ai,
    smolagents,
    strands,
)
_FRAMEWORK_PATCHES = [Patches(framework.PATCHES) for framework in FRAMEWORKS]
PATCHES = (*_FRAMEWORK_PATCHES, tools.override_patches)
