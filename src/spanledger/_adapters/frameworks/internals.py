"""All that we use of the frameworks beyond their public API, each with its reason."""

from .runs import NO_LIMIT, NO_TOOLS, Package

AUTOGEN, AUTOGEN_CORE = Package("autogen-agentchat", "0.7"), Package("autogen-core", "0.7")
CREWAI = Package("crewai", "1.15")
GOOGLE_ADK = Package("google-adk", "2")
LLAMA_INDEX, WORKFLOWS = Package("llama-index-core", "0.14"), Package("llama-index-workflows", "2")
OPENAI_AGENTS = Package("openai-agents", "0.2")
PYDANTIC_AI = Package("pydantic-ai-slim", "1")
SMOLAGENTS = Package("smolagents", "1.20")
STRANDS = Package("strands-agents", "1")

# An agent at this limit returns its last tool's result, as one does that is meant to run a single round.
MAX_TOOL_ITERATIONS = AUTOGEN.target("autogen_agentchat.agents", "AssistantAgent._max_tool_iterations", NO_LIMIT)

# `role` has the user's inputs filled in. This is the template that the app wrote.
ROLE_TEMPLATE = CREWAI.target("crewai", "Agent._original_role", "agents are named for their class")

# A tool's code is a field of the tool, which the SDK compares by identity. Hooks cannot make a span current.
INVOKE_TOOL = OPENAI_AGENTS.target(
    "agents.run_internal.tool_execution", "_invoke_function_tool_with_metadata", NO_TOOLS
)

# To await the handler would end the turn only after the app had gone on.
RESULT_TASK = WORKFLOWS.target("workflows.handler", "WorkflowHandler._result_task", "a run's turn ends as it begins")
# With `early_stopping_method="generate"`, the best guess comes back as any answer does.
_WORKFLOW = "llama_index.core.agent.workflow"
BEST_GUESS = tuple(
    LLAMA_INDEX.target(_WORKFLOW, f"{kind}._generate_early_stopping_response", NO_LIMIT)
    for kind in ("BaseWorkflowAgent", "AgentWorkflow")
)
