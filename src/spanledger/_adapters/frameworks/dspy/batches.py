"""Stops DSPy's evaluations, parallel runs and optimisers at a refusal, and raises it to the app.

They take any exception for a bad example, score it as 0 and go on. Under a spent budget they would return a score or a
program that looks like a result. So once DSPy has swallowed a refusal by a budget that all the jobs share, the next
module call raises a `RefusalInTransit`, which passes every `except Exception` up to the edge of the batch.

A refusal that the app's own code catches stops nothing, and nor does one by a budget of a single job.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from opentelemetry.context import attach, create_key, detach, get_value, set_value

from ...._core.errors import BudgetExhausted
from ...._patching import Arguments, Keywords, Table, Wrapper, argument
from ...._recorder import RefusalInTransit
from ...._recorder.sharing import SharedBudgets
from ...._support import contained
from . import internals
from .internals import NOT_STOPPED, target

_BATCH = create_key("spanledger.dspy_batch")
_WATCHING = contained("follow a refusal")
_MAX_WATCHED = 64
_SWALLOWING_MODULES = (
    "dspy.utils.parallelizer",
    "dspy.predict.best_of_n",
    "dspy.predict.refine",
    "dspy.teleprompt.",
    "dspy.propose.",
    "gepa.",
)


class _Batch:
    """One call of a DSPy function that runs many jobs, and goes on when one fails."""

    open = True
    _refusal: BudgetExhausted | None = None  # the refusal that has stopped the batch

    def __init__(self) -> None:
        self._budgets = SharedBudgets()
        # The latest exceptions that a shared budget has caused, each with its refusal.
        self._watched: deque[tuple[BaseException, BudgetExhausted]] = deque(maxlen=_MAX_WATCHED)

    @staticmethod
    def current() -> "_Batch | None":
        """Return the innermost batch that the caller is in, unless that has ended."""
        batch = get_value(_BATCH)
        if isinstance(batch, _Batch) and batch.open:
            return batch
        return None

    def watch(self, error: BaseException) -> None:
        """Keep an exception that is on its way up, if a shared budget has caused it."""
        refusal = self._shared_refusal(error)
        if refusal is not None:
            self._watched.append((error, refusal))

    def failed(self, error: BaseException) -> None:
        """Stop the batch if a shared budget has caused an exception that has ended it, or one of its jobs."""
        refusal = self._shared_refusal(error)
        if refusal is not None and self._refusal is None:
            self._refusal = refusal

    def refusal(self) -> BudgetExhausted | None:
        """Return the refusal that has stopped the batch, or None."""
        if self._refusal is None:
            for error, refusal in self._watched.copy():
                if _is_swallowed_by_dspy(error):
                    self._refusal = refusal
                    break
        return self._refusal

    def close(self) -> BudgetExhausted | None:
        """End the batch, and return the refusal that has stopped it, or None."""
        refusal = self.refusal()
        self.open = False
        self._watched.clear()
        return refusal

    def _shared_refusal(self, error: BaseException) -> BudgetExhausted | None:
        with _WATCHING:
            return self._budgets.refusal_behind(error)
        return None


def _is_swallowed_by_dspy(error: BaseException) -> bool:
    """Return whether DSPy's code has caught an exception. A traceback begins at the last frame that it has reached."""
    traceback = error.__traceback__
    if traceback is None:
        return False
    module = str(traceback.tb_frame.f_globals.get("__name__"))
    return module.startswith(_SWALLOWING_MODULES)


def watch(error: BaseException) -> None:
    """Tell the batch that the caller is in, if there is one, of an exception that is on its way up."""
    batch = _Batch.current()
    if batch is not None:
        batch.watch(error)


def _leave_if_stopped() -> None:
    """Begin no more work in a batch that a refusal has stopped."""
    batch = _Batch.current()
    refusal = batch.refusal() if batch else None
    if refusal is not None:
        raise RefusalInTransit(refusal) from refusal


def watched(call: Wrapper, call_async: Wrapper) -> tuple[Wrapper, Wrapper]:
    """Extend the wrappers for a module's call, so that the call stops with its batch and tells it of a refusal."""

    def wrapper(wrapped: Any, module: Any, args: Arguments, kwargs: Keywords) -> Any:
        _leave_if_stopped()
        try:
            return call(wrapped, module, args, kwargs)
        except Exception as error:
            watch(error)
            raise

    async def async_wrapper(wrapped: Any, module: Any, args: Arguments, kwargs: Keywords) -> Any:
        _leave_if_stopped()
        try:
            return await call_async(wrapped, module, args, kwargs)
        except Exception as error:
            watch(error)
            raise

    return wrapper, async_wrapper


def _run_batch(batch: _Batch, run: Callable[[], Any]) -> Any:
    """Call `run` in `batch`. If a refusal stops the batch, raise it in place of the result or DSPy's own error."""
    _leave_if_stopped()
    token = attach(set_value(_BATCH, batch))
    try:
        result = run()
    except (Exception, RefusalInTransit) as error:
        batch.failed(error)
        if batch.refusal() is None:
            raise
    finally:
        detach(token)
        refusal = batch.close()

    if refusal is None:
        return result
    watch(refusal)  # A batch above may swallow it in turn.
    raise refusal


def _run_loop(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run an optimiser, or a module that tries another several times, as a batch."""
    return _run_batch(_Batch(), lambda: wrapped(*args, **kwargs))


def _run_jobs(wrapped: Any, executor: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run an executor's jobs as a batch, and cancel those that have not begun when a refusal stops it."""
    batch = _Batch()
    function = argument(args, kwargs, 0, "function")
    data = argument(args, kwargs, 1, "data")
    running: set[Future[None]] = set()

    def run_job(item: object) -> Any:
        ended: Future[None] = Future()
        running.add(ended)
        token = attach(set_value(_BATCH, batch))  # A pool's thread inherits no context from work outside any span.
        try:
            _leave_if_stopped()
            return function(item)
        except Exception as error:
            batch.failed(error)
            raise
        finally:
            detach(token)
            if batch.refusal() is not None:
                executor.cancel_jobs.set()
            running.discard(ended)
            ended.set_result(None)

    def run_all() -> Any:
        try:
            return wrapped(run_job, data)
        except (Exception, RefusalInTransit):
            # DSPy leaves the jobs in other threads running. Their calls belong in the report that the app gets.
            if batch.refusal() is not None:
                wait(running.copy(), timeout=executor.timeout or None)
            raise

    return _run_batch(batch, run_all)


# Any other optimiser lets a refusal out by itself, or catches exceptions only inside one of these.
_LOOPS = {
    "dspy.predict.best_of_n": "BestOfN.forward",
    "dspy.predict.refine": "Refine.forward",
    "dspy.teleprompt.avatar_optimizer": "AvatarOptimizer.compile",
    "dspy.teleprompt.bettertogether": "BetterTogether.compile",
    "dspy.teleprompt.bootstrap": "BootstrapFewShot.compile",
    "dspy.teleprompt.gepa.gepa": "GEPA.compile",
    "dspy.teleprompt.infer_rules": "InferRules.compile",
    "dspy.teleprompt.mipro_optimizer_v2": "MIPROv2.compile",
    "dspy.teleprompt.simba": "SIMBA.compile",
}

PATCHES: Table = {
    internals.RUN_JOBS: _run_jobs,
    **{target(module, name, NOT_STOPPED): _run_loop for module, name in _LOOPS.items()},
}
