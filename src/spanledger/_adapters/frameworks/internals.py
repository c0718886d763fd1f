"""All that we use of the frameworks beyond their public API, each with its reason."""

from typing import Any

from .runs import NO_LIMIT, NO_TOOLS, Package

AUTOGEN, AUTOGEN_CORE = Package("autogen-agentchat"), Package("autogen-core")
CREWAI = Package("crewai")
GOOGLE_ADK = Package("google-adk")
LLAMA_INDEX, WORKFLOWS = Package("llama-index-core"), Package("llama-index-workflows")
OPENAI_AGENTS = Package("openai-agents")
PYDANTIC_AI = Package("pydantic-ai-slim")
SMOLAGENTS = Package("smolagents")
STRANDS = Package("strands-agents")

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


def role_of(agent: Any) -> object:
    """A CrewAI agent's, without the user's inputs. The template is `None` until some are filled in."""
    if hasattr(agent, "_original_role"):
        return agent._original_role or agent.role
    return _ROLE_TEMPLATE.read(agent) if hasattr(agent, "interpolate_inputs") else agent.role
