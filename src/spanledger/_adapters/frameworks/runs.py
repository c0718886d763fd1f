"""The parts of a run that several adapters share: its task, the result that describes it, and its side work."""

import asyncio
from concurrent.futures import Future
from typing import Any

from ..._core.agents import Endings
from ..._core.outcome import COMPLETED, Ending, incomplete
from ..._patching import READING_OUTCOME, Arguments, Keywords
from ..._patching.wrappers import Begin, fail, finish
from ..._recorder import RunHandle, StepHandle

_Task = asyncio.Future[Any] | Future[Any]


class BackgroundRun(RunHandle):
    """A run whose entry point may start a task and return.

    A subclass passes the task to `ends_with` from its `returned`, and overrides `task_ended` to read the outcome. A run
    that is given no task ends when its entry point returns.
    """

    _waits_for_task = False

    def ends_with(self, task: _Task) -> None:
        """Keep the run open until this task is done. A pool's future that is done already ends the run at once."""
        add_done_callback = task.add_done_callback  # If this is no task, the run must not be left waiting.
        self._waits_for_task = True
        add_done_callback(self._on_task_done)

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        """Read how the run ended, given the task's exception. Return the exception to end the run with, or None."""
        return error

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if not self._waits_for_task:
            super().end(error, ending)

    def _on_task_done(self, task: _Task) -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._waits_for_task = False
        with READING_OUTCOME:
            error = self.task_ended(error)

        if error is None:
            finish(self)
        else:
            fail(self, error)


class RowRun(BackgroundRun):
    """A run whose ending is read from its result by patterns, as an `[[agent]]` table of the settings gives them.

    The result of a generator is what it returns, or else its last item. That of a task is what the task returns.
    """

    def __init__(self, runner: Any, name: object, endings: Endings) -> None:
        self._endings = endings
        self._verdict = None if endings.completed is None else "stopped_early"
        self._task: _Task | None = None
        super().__init__(runner, name)

    def returned(self, result: object) -> None:
        if isinstance(result, asyncio.Future | Future):
            self._task = result
            self.ends_with(result)
        else:
            self._verdict = self._endings.judge(result)

    def yielded(self, item: object) -> bool:
        self._verdict = self._endings.judge(item)
        return False

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        if self._task and error is None:
            self._verdict = self._endings.judge(self._task.result())
        self._task = None
        return error

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if isinstance(error, GeneratorExit) and self._verdict not in (None, "stopped_early"):
            error = None  # The app has read as far as the item that ends the run.
        if error is None and ending is None and self._task is None:
            ending = self._ending_by_result()
        super().end(error, ending)

    def _ending_by_result(self) -> Ending | None:
        match self._verdict:
            case "completed":
                return COMPLETED
            case "stopped_early":
                if self.is_member:  # Its team goes on with a best guess, and so is unfinished too.
                    self.mark(incomplete("stopped_early"))
                return incomplete("stopped_early")
            case "iteration_limit":
                self.hit_limit()
            case "suspended":
                self.suspend()
        return None


def side_work_in(run_class: type[RunHandle]) -> Begin:
    """Build a `begin` for work whose model calls are charged to a run of this class, but do not decide its outcome."""

    def begin(_: Any, args: Arguments, kwargs: Keywords) -> StepHandle | None:
        if run_class.current() is None:
            return None
        return StepHandle(None, side=True)

    return begin
