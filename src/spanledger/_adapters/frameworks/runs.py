"""Follows a framework's run that goes on in a task after its entry point has returned."""

import asyncio
from typing import Any

from ..._core.outcome import Ending
from ..._patching import READING_OUTCOME
from ..._patching.wrappers import fail, finish
from ..._recorder import RunHandle


class BackgroundRun(RunHandle):
    """A run whose entry point may start a task and return.

    A subclass passes the task to `ends_with` from its `returned`, and overrides `task_ended` to read the outcome. A run
    that is given no task ends when its entry point returns.
    """

    _waits_for_task = False

    def ends_with(self, task: "asyncio.Future[Any]") -> None:
        """Keep the run open until this task is done."""
        task.add_done_callback(self._on_task_done)
        self._waits_for_task = True

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        """Read how the run ended, given the task's exception. Return the exception to end the run with, or None."""
        return error

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if not self._waits_for_task:
            super().end(error, ending)

    def _on_task_done(self, task: "asyncio.Future[Any]") -> None:
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._waits_for_task = False
        with READING_OUTCOME:
            error = self.task_ended(error)

        if error is None:
            finish(self)
        else:
            fail(self, error)
