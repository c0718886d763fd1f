"""Tells an Agno run's own model calls from those beside it, and keeps Agno from retrying a call that was refused."""

import sys
from typing import Any

from opentelemetry.context import create_key, get_value, set_value

from ...._patching import Arguments, Keywords, Table, calls, streams
from ...._recorder import StepHandle, is_refusal
from ...._support import contained
from ..internals import AGNO
from ..packages import SIDE_CALL_DECIDES
from .internals import IS_RETRYABLE
from .runs import AgnoRun

_SIDE_WORK = create_key("spanledger.agno.side_work")  # Its value is the run that the work stands beside.


def is_side_work() -> bool:
    """Return whether the caller works beside the current run's own loop, as on a memory or a summary."""
    run = get_value(_SIDE_WORK)
    return run is not None and run is AgnoRun.current()


def _begin_response(model: Any, args: Arguments, kwargs: Keywords) -> StepHandle | None:
    """Make side calls of a model's work unless it is for the answer. Agno gives the run's output to the main loop."""
    run = AgnoRun.current()
    if run is None:
        return None
    run.find_session()

    runner = run.runner
    writes_answer = any(model is getattr(runner, name, None) for name in ("output_model", "parser_model"))
    if writes_answer or kwargs.get("run_response") is not None:
        return None
    if run.is_team and not hasattr(runner, "model"):  # A workflow has no model. This is one that a step calls itself.
        return None

    handle = StepHandle(None, side=True)
    handle.context = set_value(_SIDE_WORK, run, handle.context)
    return handle


def _is_retryable(wrapped: Any, model: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Keep both a model and the run above it from sleeping and trying again after a refusal."""
    error = sys.exception()  # The argument may be a copy of this, without its cause.
    was_refused = False
    final_error = None
    with contained("stop the retries of a refused call"):
        was_refused = error is not None and is_refusal(error)
        if was_refused and _would_retry_run():
            final_error = _not_retried(error)

    if final_error:
        raise final_error from error
    return not was_refused and wrapped(*args, **kwargs)


def _would_retry_run() -> bool:
    """Return whether the current run has retries, and no other model that a budget might admit."""
    run = AgnoRun.current()
    if run is None or not getattr(run.runner, "retries", 0):
        return False
    return run.is_refused or run.runner.fallback_config is None


def _not_retried(error: Any) -> Exception:
    """Return a guardrail's error that reads as `error` does. It is the only sort that ends a run with no retry."""
    final_error: Any = sys.modules["agno.exceptions"].InputCheckError(str(error))
    final_error.type = error.type
    final_error.error_id = error.error_id
    return final_error  # type: ignore[no-any-return]


PATCHES: Table = {
    AGNO.target("agno.models.base", "Model.response Model.aresponse", SIDE_CALL_DECIDES): calls(_begin_response),
    AGNO.target("agno.models.base", "Model.response_stream Model.aresponse_stream", SIDE_CALL_DECIDES): streams(
        _begin_response
    ),
    IS_RETRYABLE: _is_retryable,
}
