"""Keeps Inspect from retrying a task in which a sample was refused, as each retry would give it a fresh budget."""

import sys
from typing import Any

from ...._patching import Arguments, Keywords, Table
from ...._support import contained
from .internals import ABANDON_TASK_RETRY, EVAL_SET_STOP, TASK_ID_OF_EVAL

_STOPPING_RETRIES = contained("stop a task's retries")

# The ids of the latest eval set's refused tasks. A process runs one eval set at a time.
_refused_tasks: set[str] = set()


def forgo_retries(eval_id: str, *, in_eval_set: bool) -> None:
    """Tell Inspect not to retry the task that this eval is an attempt at. A later call of `eval_set` resumes it."""
    with _STOPPING_RETRIES:
        eval_state = sys.modules.get(ABANDON_TASK_RETRY.module)
        task_id_of = TASK_ID_OF_EVAL.read(eval_state)
        abandon_retry = ABANDON_TASK_RETRY.read(eval_state)
        if task_id_of is None or abandon_retry is None:
            return

        task_id = task_id_of(eval_id)
        abandon_retry(task_id)
        if in_eval_set:
            _refused_tasks.add(task_id)


def _stop_after_attempt(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Extend the rule by which an eval set with `retry_immediate=False` gives up. Each eval set makes it as it begins.

    Such a set would sleep through its back-off, leave the abandoned task out of its next pass, and report success.
    """
    _refused_tasks.clear()
    is_out_of_attempts = wrapped(*args, **kwargs)

    def should_stop(retry_state: Any) -> bool:
        return is_out_of_attempts(retry_state) or _has_refused_task(retry_state)

    return should_stop


def _has_refused_task(retry_state: Any) -> bool:
    """Return whether a task that was refused has failed in the eval set's latest pass."""
    with _STOPPING_RETRIES:
        logs = retry_state.outcome.result()
        return any(log.status != "success" and log.eval.task_id in _refused_tasks for log in logs)
    return False


PATCHES: Table = {EVAL_SET_STOP: _stop_after_attempt}
