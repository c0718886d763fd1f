"""Traces the run of a composed runnable, such as `prompt | model`, as a turn."""

from typing import Any

from ..._core.outcome import Ending
from ..._patching import Arguments, Keywords, Table, argument, calls, streams
from ..._recorder import CHAIN, TurnHandle
from ..._support import Target
from ..formats.json_values import as_dict, items, text
from .run_config import keys_of, own_config


class _BatchRun(TurnHandle):
    """A batch with `return_exceptions`. It returns its failures among its results, and the first one fails the turn."""

    _error: Exception | None = None

    def returned(self, value: object) -> None:
        for result in items(value):
            if isinstance(result, Exception):
                self._error = result
                return

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error or self._error, ending)


def begin_chain(runnable: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    """Begin a turn for a chain's run. A chain that runs inside any operation of ours is only a part of that."""
    if not TurnHandle.is_outermost():
        return None

    config = argument(args, kwargs, 1, "config")
    configs = items(config) or [config]  # A batch may have one for each input.

    # A batch is one turn, with the keys that all its inputs share. Each model call still goes by its own input's keys.
    keys = keys_of(own_config(runnable), configs[0])
    for other_config in configs[1:]:
        other_keys = keys_of(own_config(runnable), other_config)
        keys = {key: value for key, value in keys.items() if _is_same(other_keys.get(key), value)}

    name = text(as_dict(configs[0]).get("run_name")) or text(runnable.name)
    if not name:
        name = type(runnable).__name__.partition("[")[0]  # A generic class has its arguments in its name.

    if kwargs.get("return_exceptions"):
        return _BatchRun(name, CHAIN, keys)
    return TurnHandle(name, CHAIN, keys)


def _is_same(first: object, second: object) -> bool:
    """Return whether two values of metadata are the same. Metadata can hold objects that cannot be compared."""
    if first is second:
        return True
    return isinstance(first, str | int) and isinstance(second, str | int) and first == second


def _target(module: str, class_name: str, method: str) -> Target:
    """Return the target for a method of a runnable and its async twin."""
    names = f"{class_name}.{method} {class_name}.a{method}"
    return Target(f"langchain_core.runnables.{module}", names, lost="a chain is no turn")


# `RunnableSequence.stream` and `RunnableParallel.stream` call `transform`, so they need no patch. Nor does
# `RunnableParallel.batch`, which makes one `invoke` for each input.
PATCHES: Table = {
    _target("base", "RunnableSequence", "invoke"): calls(begin_chain),
    _target("base", "RunnableSequence", "batch"): calls(begin_chain),
    _target("base", "RunnableSequence", "transform"): streams(begin_chain),
    _target("base", "RunnableParallel", "invoke"): calls(begin_chain),
    _target("base", "RunnableParallel", "transform"): streams(begin_chain),
    _target("retry", "RunnableRetry", "invoke"): calls(begin_chain),
    _target("retry", "RunnableRetry", "batch"): calls(begin_chain),
    _target("fallbacks", "RunnableWithFallbacks", "invoke"): calls(begin_chain),
    _target("fallbacks", "RunnableWithFallbacks", "batch"): calls(begin_chain),
    _target("fallbacks", "RunnableWithFallbacks", "stream"): streams(begin_chain),
}
