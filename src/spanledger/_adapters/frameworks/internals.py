"""All that we use of the frameworks beyond their public API, each with its reason."""

import sys
from typing import Any

from ..._support import Target
from .runs import FORGOTTEN, NO_LIMIT, NO_TOOLS, SHOWN, Package

AUTOGEN, AUTOGEN_CORE = Package("autogen-agentchat"), Package("autogen-core")
CREWAI = Package("crewai")
GOOGLE_ADK = Package("google-adk")
LLAMA_INDEX, WORKFLOWS = Package("llama-index-core"), Package("llama-index-workflows")
OPENAI_AGENTS = Package("openai-agents")
PYDANTIC_AI = Package("pydantic-ai-slim")
SMOLAGENTS = Package("smolagents")
STRANDS = Package("strands-agents")

# A tool that begins while its reply is still streaming passes through no public method of the runner.
RUN_EAGER_TOOL = Target(
    "anthropic.lib.tools._beta_runner", "BaseSyncToolRunner._run_tool BaseAsyncToolRunner._run_tool", SHOWN, "2.25"
)

# An agent at this limit returns its last tool's result, as one does that is meant to run a single round.
MAX_TOOL_ITERATIONS = AUTOGEN.target("autogen_agentchat.agents", "AssistantAgent._max_tool_iterations", NO_LIMIT)

# `role` has the user's inputs filled in. This is the template that the app wrote.
_ROLE_TEMPLATE = CREWAI.target("crewai", "Agent._original_role", "agents are named for their class")

# A tool's code is a field of the tool, which the SDK compares by identity. Hooks cannot make a span current.
INVOKE_TOOL = OPENAI_AGENTS.target(
    "agents.run_internal.tool_execution", "_invoke_function_tool_with_metadata", NO_TOOLS
)

# To await the handler would end the turn only after the app had gone on.
RESULT_TASK = WORKFLOWS.target("workflows.handler", "WorkflowHandler._result_task", "its runs are `unverified`")
# With `early_stopping_method="generate"`, the best guess comes back as any answer does.
_WORKFLOW = "llama_index.core.agent.workflow"
BEST_GUESS = tuple(
    LLAMA_INDEX.target(_WORKFLOW, f"{kind}._generate_early_stopping_response", NO_LIMIT)
    for kind in ("BaseWorkflowAgent", "AgentWorkflow")
)
# This archives a memory's oldest messages, and only then has its blocks summarise them.
FLUSH_MEMORY = LLAMA_INDEX.target("llama_index.core.memory.memory", "Memory._manage_queue", FORGOTTEN)


def tool_error_record(text: str) -> object:
    """Return what `INVOKE_TOOL` gives for an error of the SDK's own, which need not fit the tool's output schema."""
    return sys.modules["agents.tool"]._FunctionToolInvocationResult(text, is_sdk_generated_error=True)


def role_of(agent: Any) -> object:
    """A CrewAI agent's, without the user's inputs. The template is `None` until some are filled in."""
    if hasattr(agent, "_original_role"):
        return agent._original_role or agent.role
    return _ROLE_TEMPLATE.read(agent) if hasattr(agent, "interpolate_inputs") else agent.role
