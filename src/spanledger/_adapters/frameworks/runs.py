"""What the frameworks' modules share."""

import asyncio
import sys
from typing import Any, NamedTuple

from ..._core.outcome import Ending
from ..._patching import READING_OUTCOME, Patches, Wrapper
from ..._patching.wrappers import fail, finish
from ..._recorder import RunHandle, ToolHandle
from ..._support import Target
from ..._support.targets import owner_of

NO_TURN = "its runs are inferred from their requests, as hand-written loops are"
NO_TOOLS = "its tools' spans are inferred, and budgets cannot refuse them"
NO_LIMIT = "a run that is stopped by a limit may look completed"
SHOWN = "a model may be shown a refusal's message"
FORGOTTEN = "a refusal may drop finished work from the history"

lazy_patches = Patches({})
"""For what is patched only once a run has begun."""


class Package(NamedTuple):
    """A framework's distribution."""

    name: str

    def target(self, module: str, names: str, lost: str = NO_TURN) -> Target:
        return Target(module, names, lost, package=self.name)


class BackgroundRun(RunHandle):
    """A run whose entry point starts a task and returns. It ends with the task."""

    _waits = False

    def ends_with(self, task: "asyncio.Future[Any]") -> None:
        task.add_done_callback(self._task_done)
        self._waits = True

    def task_ended(self, error: BaseException | None) -> BaseException | None:
        """Reads the outcome. Returns the exception that the run ended with, if it did."""
        return error

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if not self._waits:
            super().end(error, ending)

    def _task_done(self, task: "asyncio.Future[Any]") -> None:
        self._waits, error = False, asyncio.CancelledError() if task.cancelled() else task.exception()
        with READING_OUTCOME:
            error = self.task_ended(error)
        if error is None:
            finish(self)
        else:
            fail(self, error)


def tool_call(
    name: str, call_id: str | None, arguments: object, kind: type[ToolHandle] = ToolHandle, *, is_apps_name: bool = True
) -> Any:
    """A handle of this `kind`. `None` outside a run, and where a tool hands its call on to a base or a delegate."""
    outer = ToolHandle.current()
    if (outer and (outer.call_id == call_id if call_id else outer.name == name)) or not RunHandle.is_inside():
        return None
    return kind("framework", name, call_id, arguments, is_apps_name=is_apps_name)


def wrap_overrides(method: Target, wrapper: Wrapper) -> None:
    """Wrap the overrides of a base class's method. It is done for each run, as apps define tools at any time."""
    base, name = owner_of(sys.modules.get(method.module), method.names), method.names.rpartition(".")[2]
    kinds: list[type] = type.__subclasses__(base) if isinstance(base, type) else []
    for kind in kinds:
        kinds += type.__subclasses__(kind)
        if name in vars(kind):
            lazy_patches.wrap(kind, name, wrapper)
