"""Lets the model calls of other samples finish before a refusal fails an eval.

Inspect cancels every sample when one fails. Their calls have been admitted and may be billed, but their usage would be
lost. The wait is only for a budget that the samples share: under a sample's own budget the others would just go on.
"""

import sys
from contextvars import ContextVar
from typing import Any

from ...._patching import READING_OUTCOME, Arguments, Keywords, Table
from ..internals import INSPECT
from ..refusals import RunningWork
from .runs import SampleScope

_GENERATE = INSPECT.target("inspect_ai.model", "Model.generate", "a refusal cancels the calls of other samples")

_running_calls = RunningWork()  # A process runs its evals on one event loop at a time.
_is_generating = ContextVar("spanledger.inspect.is_generating", default=False)


async def _generate(wrapped: Any, _: Any, args: Arguments, kwargs: Keywords) -> Any:
    sample = SampleScope.current()
    if sample is None or _is_generating.get():  # A call inside another would wait for that one for ever.
        return await wrapped(*args, **kwargs)

    ended = sys.modules["anyio"].Event()  # Inspect can run on trio too.
    _is_generating.set(True)
    try:
        with _running_calls.track(ended):
            return await wrapped(*args, **kwargs)
    except Exception as error:
        is_shared = False
        with READING_OUTCOME:
            is_shared = sample.shared_budgets.refusal_behind(error) is not None
        if is_shared:
            await _running_calls.wait()
        raise
    finally:
        _is_generating.set(False)


PATCHES: Table = {_GENERATE: _generate}
