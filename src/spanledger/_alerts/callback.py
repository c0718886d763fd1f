"""Calls the function that the app has given as `on_budget`."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable

from .._core.alert import BudgetAlert
from .outbox import Undelivered, log


class Callback:
    """The receiver that calls the app's function once for each alert. A coroutine gets an event loop of its own."""

    def __init__(self, function: Callable[[BudgetAlert], object]) -> None:
        self._function = function

    def __call__(self, alert: BudgetAlert) -> None:
        try:
            result = self._function(alert)
            if inspect.isawaitable(result):
                _run_to_its_end(result)
        except BaseException as error:  # Not even `sys.exit()` may end the thread that later alerts need.
            # The exception's message could quote a secret URL, so it shows only at debug level.
            log.debug("spanledger: on_budget raised an exception", exc_info=error)
            reason = f"it raised {type(error).__name__}. The 'spanledger' logger has details at DEBUG level"
            raise Undelivered(reason) from None


def _run_to_its_end(awaitable: Awaitable[object]) -> None:
    async def wait() -> None:
        await awaitable

    asyncio.run(wait())
