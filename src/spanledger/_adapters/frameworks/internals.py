"""Names each framework's distribution, and all that we use of the frameworks beyond their public API, with reasons.

An adapter that is a package keeps its private names in an `internals.py` of its own.
"""

import sys
from typing import Any

from ..._support import Target
from .packages import NO_LIMIT, NO_TOOLS, REFUSAL_SHOWN, WORK_DROPPED, Package

AGENT_FRAMEWORK = Package("agent-framework-core")
AGENT_FRAMEWORK_ORCHESTRATIONS = Package("agent-framework-orchestrations")
AGNO = Package("agno")
AUTOGEN = Package("autogen-agentchat")
AUTOGEN_CORE = Package("autogen-core")
CREWAI = Package("crewai")
DSPY = Package("dspy")
GOOGLE_ADK = Package("google-adk")
HAYSTACK = Package("haystack-ai")
HERMES = Package("hermes-agent")
INSPECT = Package("inspect-ai")
LLAMA_INDEX = Package("llama-index-core")
LLAMA_INDEX_WORKFLOWS = Package("llama-index-workflows")
OPENAI_AGENTS = Package("openai-agents")
PYDANTIC_AI = Package("pydantic-ai-slim")
SMOLAGENTS = Package("smolagents")
STRANDS = Package("strands-agents")

# Anthropic: a tool that begins while its reply is still streaming passes through no public method of the runner.
RUN_EAGER_TOOL = Target(
    "anthropic.lib.tools._beta_runner",
    "BaseSyncToolRunner._run_tool BaseAsyncToolRunner._run_tool",
    lost=REFUSAL_SHOWN,
    since="2.25",
)

# AutoGen: an agent at this limit returns its last tool's result, just as an agent that is meant to run one round does.
MAX_TOOL_ITERATIONS = AUTOGEN.target("autogen_agentchat.agents", "AssistantAgent._max_tool_iterations", NO_LIMIT)

# CrewAI: the public `role` has the user's inputs filled in. This is the template that the app wrote.
_ROLE_TEMPLATE = CREWAI.target("crewai", "Agent._original_role", "agents are named for their class")

# Hermes: only this attribute tells the agent that reviews a finished conversation from the one that held it.
HERMES_WRITE_ORIGIN = HERMES.target(
    "run_agent", "AIAgent._memory_write_origin", "its background reviews are named as its main runs are"
)

# Hermes: if a summary fails for any cause but those that this function knows, the messages to summarise are dropped.
HERMES_SUMMARY_QUOTA_ERROR = HERMES.target(
    "agent.context_compressor", "_is_summary_access_or_quota_error", WORK_DROPPED
)

# OpenAI Agents: we cannot wrap a tool's code, as that is a field of the tool, which the SDK compares by identity.
# The SDK's hooks cannot make a span current.
INVOKE_TOOL = OPENAI_AGENTS.target(
    "agents.run_internal.tool_execution", "_invoke_function_tool_with_metadata", NO_TOOLS
)

# LlamaIndex: if we awaited the handler instead of watching its task, the turn would end only after the app had gone on.
RESULT_TASK = LLAMA_INDEX_WORKFLOWS.target(
    "workflows.handler", "WorkflowHandler._result_task", "its runs are `unverified`"
)

# LlamaIndex: with `early_stopping_method="generate"`, an agent at its limit gives a best guess that looks like any
# other answer.
AGENT_EARLY_STOP = LLAMA_INDEX.target(
    "llama_index.core.agent.workflow", "BaseWorkflowAgent._generate_early_stopping_response", NO_LIMIT
)
WORKFLOW_EARLY_STOP = LLAMA_INDEX.target(
    "llama_index.core.agent.workflow", "AgentWorkflow._generate_early_stopping_response", NO_LIMIT
)

# LlamaIndex: this method archives a memory's oldest messages, and only then has the memory's blocks summarise them.
FLUSH_MEMORY = LLAMA_INDEX.target("llama_index.core.memory.memory", "Memory._manage_queue", WORK_DROPPED)


def tool_error_record(text: str) -> object:
    """Return what `INVOKE_TOOL` gives for an error of the SDK's own, which need not fit the tool's output schema."""
    record_class = sys.modules["agents.tool"]._FunctionToolInvocationResult
    return record_class(text, is_sdk_generated_error=True)


def role_of(agent: Any) -> object:
    """Return a CrewAI agent's role as the app wrote it, without the user's inputs."""
    if hasattr(agent, "_original_role"):
        return agent._original_role or agent.role  # The template is None until inputs have been filled in.
    if hasattr(agent, "interpolate_inputs"):
        return _ROLE_TEMPLATE.read(agent)  # The template is gone, and `role` may hold inputs. This warns.
    return agent.role
