"""Names all that we use of Agno beyond its public API, with reasons."""

from ..internals import AGNO
from ..packages import NO_LIMIT

# These functions do the work of an async run, whole or streamed. A run in the background reaches them in a task
# that its entry point does not return.
_BACKGROUND_RUNS_INFERRED = "its runs in the background are inferred from their requests"
ASYNC_WORK = [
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

# A streamed workflow never gives the app its output, which alone has its status. These methods are passed it.
WORKFLOW_STREAMS = AGNO.target(
    "agno.workflow.workflow",
    "Workflow._execute_stream Workflow._continue_execute_stream",
    "a streamed workflow that pauses may look completed",
)

# A tool's result keeps only the text of its exception. The exception itself goes to this module's logger.
LOG_TOOL_ERROR = AGNO.target("agno.tools.function", "log_exception", "a tool's error has no type")

# A team or a loop that has used all of its iterations has the status of one that has finished.
LOG_TEAM_WARNING = AGNO.target("agno.team._run", "log_warning", NO_LIMIT)
LOOP_ENDS = AGNO.target("agno.workflow.loop", "Loop._evaluate_end_condition Loop._aevaluate_end_condition", NO_LIMIT)

# Each provider's model turns any exception into an error that is retried. No setting exempts a class of error.
IS_RETRYABLE = AGNO.target("agno.models.base", "Model._is_retryable_error", "a refused call waits through its retries")
