"""Names all that we use of Microsoft's Agent Framework beyond its public API, with reasons."""

from ..internals import AGENT_FRAMEWORK, AGENT_FRAMEWORK_ORCHESTRATIONS
from ..packages import NO_LIMIT, NO_TOOLS, SIDE_CALL_DECIDES, WORK_DROPPED

# These names are public, but their modules are not. The package imports each module when the app first
# uses one of its names, and a patch on the package itself would import them all.
RAW_AGENT_RUN = AGENT_FRAMEWORK.target("agent_framework._agents", "RawAgent.run")
AGENT_MIDDLEWARE_RUN = AGENT_FRAMEWORK.target("agent_framework._middleware", "AgentMiddlewareLayer.run")
CHAT_REQUEST = AGENT_FRAMEWORK.target("agent_framework._middleware", "ChatMiddlewareLayer.get_response", WORK_DROPPED)
CLIENT_TOOL_LOOP = AGENT_FRAMEWORK.target("agent_framework._tools", "FunctionInvocationLayer.get_response")
FUNCTION_TOOL_INVOKE = AGENT_FRAMEWORK.target("agent_framework._tools", "FunctionTool.invoke", NO_TOOLS)
GRAPH_WORKFLOW_RUN = AGENT_FRAMEWORK.target("agent_framework._workflows._workflow", "Workflow.run")
FUNCTIONAL_WORKFLOW_RUN = AGENT_FRAMEWORK.target("agent_framework._workflows._functional", "FunctionalWorkflow.run")
WORKFLOW_AGENT_RUN = AGENT_FRAMEWORK.target("agent_framework._workflows._agent", "WorkflowAgent.run")
RESPONSE_STREAM = AGENT_FRAMEWORK.target(
    "agent_framework._types", "ResponseStream", "its streamed runs may look cancelled"
)

# At each of these limits a run returns what looks like any other answer.
FORCED_ANSWER = AGENT_FRAMEWORK.target(
    "agent_framework._tools", "_ensure_function_invocation_limit_fallback_response", NO_LIMIT
)
LOOP_SHOULD_STOP = AGENT_FRAMEWORK.target(
    "agent_framework._harness._loop", "AgentLoopMiddleware._evaluate_stop", NO_LIMIT
)
GROUP_CHAT_AT_LIMIT = AGENT_FRAMEWORK_ORCHESTRATIONS.target(
    "agent_framework_orchestrations._base_group_chat_orchestrator",
    "BaseGroupChatOrchestrator._check_round_limit",
    NO_LIMIT,
)
MAGENTIC_WITHIN_LIMITS = AGENT_FRAMEWORK_ORCHESTRATIONS.target(
    "agent_framework_orchestrations._magentic", "MagenticOrchestrator._check_within_limits_or_complete", NO_LIMIT
)

# This method calls each context provider after the answer, whatever the provider's class.
AFTER_RUN_PROVIDERS = AGENT_FRAMEWORK.target(
    "agent_framework._agents", "BaseAgent._run_after_providers", SIDE_CALL_DECIDES
)
