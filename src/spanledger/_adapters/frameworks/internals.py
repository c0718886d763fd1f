"""Names each framework's distribution, and all that we use of the frameworks beyond their public API, with reasons."""

import sys
from typing import Any

from ..._support import Target
from .packages import NO_LIMIT, NO_TOOLS, REFUSAL_SHOWN, SIDE_CALL_DECIDES, WORK_DROPPED, Package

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

# Agent Framework: these names are public, but their modules are not. The package imports each module when the app first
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

# Agent Framework: at each of these limits a run returns what looks like any other answer.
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

# Agent Framework: this method calls each context provider after the answer, whatever the provider's class.
AFTER_RUN_PROVIDERS = AGENT_FRAMEWORK.target(
    "agent_framework._agents", "BaseAgent._run_after_providers", SIDE_CALL_DECIDES
)

# Agno: these functions do the work of an async run, whole or streamed. A run in the background reaches them in a task
# that its entry point does not return.
_BACKGROUND_RUNS_INFERRED = "its runs in the background are inferred from their requests"
AGNO_ASYNC_WORK = [
    AGNO.target(module, names, _BACKGROUND_RUNS_INFERRED)
    for module, names in (
        ("agno.agent._run", "_arun _arun_stream"),
        ("agno.agent._run", "_acontinue_run _acontinue_run_stream"),
        ("agno.team._run", "_arun _arun_stream"),
        ("agno.team._run", "_acontinue_run _acontinue_run_stream"),
        ("agno.workflow.workflow", "Workflow._aexecute Workflow._aexecute_stream"),
        ("agno.workflow.workflow", "Workflow._acontinue_execute Workflow._acontinue_execute_stream"),
    )
]

# Agno: a streamed workflow never gives the app its output, which alone has its status. These methods are passed it.
AGNO_WORKFLOW_STREAMS = AGNO.target(
    "agno.workflow.workflow",
    "Workflow._execute_stream Workflow._continue_execute_stream",
    "a streamed workflow that pauses may look completed",
)

# Agno: a tool's result keeps only the text of its exception. The exception itself goes to this module's logger.
AGNO_LOG_TOOL_ERROR = AGNO.target("agno.tools.function", "log_exception", "a tool's error has no type")

# Agno: a team or a loop that has used all of its iterations has the status of one that has finished.
AGNO_LOG_TEAM_WARNING = AGNO.target("agno.team._run", "log_warning", NO_LIMIT)
AGNO_LOOP_ENDS = AGNO.target(
    "agno.workflow.loop", "Loop._evaluate_end_condition Loop._aevaluate_end_condition", NO_LIMIT
)

# Agno: each provider's model turns any exception into an error that is retried. No setting exempts a class of error.
AGNO_IS_RETRYABLE = AGNO.target(
    "agno.models.base", "Model._is_retryable_error", "a refused call waits through its retries"
)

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

# Inspect: its public hooks cannot make a span current or refuse a tool. Registering one also prints a banner, and keeps
# each sample's events in memory. Apps import its functions by name, so we patch them in the modules that call them.
_INSPECT_SAMPLES = "inspect_ai._eval.task.run"
RUN_SAMPLE = INSPECT.target(_INSPECT_SAMPLES, "task_run_sample")
SAMPLE_ATTEMPT = INSPECT.target(_INSPECT_SAMPLES, "active_sample")
SAMPLE_RECORD = INSPECT.target(_INSPECT_SAMPLES, "create_eval_sample", NO_LIMIT)
SAMPLE_ERROR = INSPECT.target(
    "inspect_ai._eval.task.error", "SampleErrorHandler.__call__", "a sample whose scorer fails may look completed"
)
CALL_TOOL = INSPECT.target("inspect_ai.model._call_tools", "call_tool", NO_TOOLS)
FETCH_CACHED = INSPECT.target("inspect_ai.model._model", "cache_fetch", "replies from its cache get no span")
_INSPECT_BATCHES = "inspect_ai.model._providers.util.batch"
SEND_BATCHES = INSPECT.target(_INSPECT_BATCHES, "Batcher._batch_worker", "one sample is charged for the batches of all")
JOIN_BATCH = INSPECT.target(_INSPECT_BATCHES, "Batcher.generate_for_request", "a sample in a batch may look free")

# Inspect: `run`, `as_tool` and `handoff` each apply an agent's limits, and open a span with its name inside them.
_INSPECT_AGENT_RUNNERS = ("inspect_ai.agent._run", "inspect_ai.agent._as_tool", "inspect_ai.model._call_tools")
AGENT_LIMITS = [INSPECT.target(module, "apply_limits") for module in _INSPECT_AGENT_RUNNERS]
AGENT_SPANS = [INSPECT.target(module, "span") for module in _INSPECT_AGENT_RUNNERS]

# Inspect: each of these modules opens a scope around model calls that are not the agent's own, such as a scorer's.
_INSPECT_SIDE_WORK = (
    _INSPECT_SAMPLES,
    "inspect_ai._sentinel._dispatch",
    "inspect_ai.approval._apply",
    "inspect_ai.model._compaction.summary",
    "inspect_ai.model._origin",
    "inspect_ai.review._apply",
    "inspect_ai.scorer._score",
)
SIDE_SCOPES = [INSPECT.target(module, "sentinel_scope", SIDE_CALL_DECIDES) for module in _INSPECT_SIDE_WORK]

# Inspect: an eval set has no public way to leave out the retries of one task.
_TASK_RETRIED = "an eval set runs a refused sample again, with a fresh budget"
TASK_ID_OF_EVAL = INSPECT.target("inspect_ai._control.eval_state", "stable_task_id_for_eval", _TASK_RETRIED)
ABANDON_TASK_RETRY = INSPECT.target("inspect_ai._control.eval_state", "abandon_task_retry", _TASK_RETRIED)
EVAL_SET_STOP = INSPECT.target("inspect_ai._eval.evalset", "stop_after_attempt", _TASK_RETRIED)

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
