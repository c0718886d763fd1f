"""Names all that we use of Inspect beyond its public API, with reasons."""

from ..internals import INSPECT
from ..packages import NO_LIMIT, NO_TOOLS, SIDE_CALL_DECIDES

# Inspect's public hooks cannot make a span current or refuse a tool. Registering one also prints a banner, and keeps
# each sample's events in memory. Apps import its functions by name, so we patch them in the modules that call them.
_SAMPLES = "inspect_ai._eval.task.run"
RUN_SAMPLE = INSPECT.target(_SAMPLES, "task_run_sample")
SAMPLE_ATTEMPT = INSPECT.target(_SAMPLES, "active_sample")
SAMPLE_RECORD = INSPECT.target(_SAMPLES, "create_eval_sample", NO_LIMIT)
SAMPLE_ERROR = INSPECT.target(
    "inspect_ai._eval.task.error", "SampleErrorHandler.__call__", "a sample whose scorer fails may look completed"
)
CALL_TOOL = INSPECT.target("inspect_ai.model._call_tools", "call_tool", NO_TOOLS)
FETCH_CACHED = INSPECT.target("inspect_ai.model._model", "cache_fetch", "replies from its cache get no span")
_BATCHES = "inspect_ai.model._providers.util.batch"
SEND_BATCHES = INSPECT.target(_BATCHES, "Batcher._batch_worker", "one sample is charged for the batches of all")
JOIN_BATCH = INSPECT.target(_BATCHES, "Batcher.generate_for_request", "a sample in a batch may look free")

# Inspect: `run`, `as_tool` and `handoff` each apply an agent's limits, and open a span with its name inside them.
_AGENT_RUNNERS = ("inspect_ai.agent._run", "inspect_ai.agent._as_tool", "inspect_ai.model._call_tools")
AGENT_LIMITS = [INSPECT.target(module, "apply_limits") for module in _AGENT_RUNNERS]
AGENT_SPANS = [INSPECT.target(module, "span") for module in _AGENT_RUNNERS]

# Each of these modules opens a scope around model calls that are not the agent's own, such as a scorer's.
_SIDE_WORK = (
    _SAMPLES,
    "inspect_ai._sentinel._dispatch",
    "inspect_ai.approval._apply",
    "inspect_ai.model._compaction.summary",
    "inspect_ai.model._origin",
    "inspect_ai.review._apply",
    "inspect_ai.scorer._score",
)
SIDE_SCOPES = [INSPECT.target(module, "sentinel_scope", SIDE_CALL_DECIDES) for module in _SIDE_WORK]

# An eval set has no public way to leave out the retries of one task.
_TASK_RETRIED = "an eval set runs a refused sample again, with a fresh budget"
TASK_ID_OF_EVAL = INSPECT.target("inspect_ai._control.eval_state", "stable_task_id_for_eval", _TASK_RETRIED)
ABANDON_TASK_RETRY = INSPECT.target("inspect_ai._control.eval_state", "abandon_task_retry", _TASK_RETRIED)
EVAL_SET_STOP = INSPECT.target("inspect_ai._eval.evalset", "stop_after_attempt", _TASK_RETRIED)
