"""Reports the limits of Agno's loops: that of a team with tasks, and that of a workflow's `Loop`."""

from typing import Any

from ...._patching import READING_OUTCOME, Arguments, Keywords, Table, argument, before
from .internals import LOG_TEAM_WARNING, LOOP_ENDS
from .runs import AgnoRun


def _report_task_limit(run: AgnoRun, _: Any, args: Arguments, kwargs: Keywords) -> None:
    """Report that a team in the mode `tasks` has used its iterations, and has work left."""
    warning = argument(args, kwargs, 0, "msg")
    if isinstance(warning, str) and warning.startswith("Reached max_iterations"):
        limit = run.runner.max_iterations
        run.hit_limit(limit, limit)


def _loop_ends(wrapped: Any, loop: Any, args: Arguments, kwargs: Keywords) -> Any:
    is_met = wrapped(*args, **kwargs)
    _check_loop(loop, is_met, args, kwargs)
    return is_met


async def _loop_ends_async(wrapped: Any, loop: Any, args: Arguments, kwargs: Keywords) -> Any:
    is_met = await wrapped(*args, **kwargs)
    _check_loop(loop, is_met, args, kwargs)
    return is_met


def _check_loop(loop: Any, is_met: object, args: Arguments, kwargs: Keywords) -> None:
    """Report a workflow's loop that ends short of its condition. One with no condition is meant to use every pass."""
    with READING_OUTCOME:
        run = AgnoRun.current()
        if run is None or is_met or loop.end_condition is None:
            return

        results = argument(args, kwargs, 0, "iteration_results")
        iterations = argument(args, kwargs, 1, "current_iteration")
        was_stopped = any(result.stop for result in results)
        if iterations >= loop.max_iterations and not was_stopped:
            run.hit_limit(iterations, loop.max_iterations)


PATCHES: Table = {
    LOG_TEAM_WARNING: before(AgnoRun.current, _report_task_limit),
    LOOP_ENDS: (_loop_ends, _loop_ends_async),
}
