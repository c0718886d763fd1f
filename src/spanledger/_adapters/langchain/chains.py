"""Composed runnables as turns."""

from typing import Any

from ..._core.outcome import Ending
from ..._patching import Arguments, Keywords, Table, argument, calls, streams
from ..._recorder import CHAIN, TurnHandle
from ..._support import Target
from ..formats.json_values import as_dict, items, text
from .run_config import keys_of, own


class _BatchHandle(TurnHandle):
    """A batch with `return_exceptions`, which returns its failures among its results."""

    _error: Exception | None = None

    def returned(self, value: object) -> None:
        self._error = next((result for result in items(value) if isinstance(result, Exception)), None)

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        super().end(error or self._error, ending)


def compose(runnable: Any, args: Arguments, kwargs: Keywords) -> TurnHandle | None:
    """Only the outermost is a turn. Inside anything of ours it is plumbing."""
    if not TurnHandle.is_outermost():
        return None
    config = argument(args, kwargs, 1, "config")
    # A batch is one turn, with the keys that all its inputs share. Each call still goes by its own.
    configs = items(config) or [config]
    keys, *others = (keys_of(own(runnable), config) for config in configs)
    keys = {name: value for name, value in keys.items() if all(_same(other.get(name), value) for other in others)}
    name = text(as_dict(configs[0]).get("run_name")) or text(runnable.name)
    name = name or type(runnable).__name__.partition("[")[0]  # A generic class has its arguments in its name.
    return (_BatchHandle if kwargs.get("return_exceptions") else TurnHandle)(name, CHAIN, keys)


def _same(one: object, other: object) -> bool:
    """Metadata can hold anything, and not everything can be compared."""
    return one is other or (isinstance(one, str | int) and isinstance(other, str | int) and one == other)


# `stream` of a sequence or a parallel is `transform`. A parallel's `batch` is one `invoke` for each input.
_COMPOSED = {
    ("base", "RunnableSequence"): ("invoke", "batch", "transform"),
    ("base", "RunnableParallel"): ("invoke", "transform"),
    ("retry", "RunnableRetry"): ("invoke", "batch"),
    ("fallbacks", "RunnableWithFallbacks"): ("invoke", "batch", "stream"),
}
PATCHES: Table = {
    Target(f"langchain_core.runnables.{module}", f"{name}.{method} {name}.a{method}", "a chain is no turn"): (
        calls(compose) if method in ("invoke", "batch") else streams(compose)
    )
    for (module, name), methods in _COMPOSED.items()
    for method in methods
}
