"""Counts the responses that a test library replays by replacing the very method that we patch.

VCR.py replaces that method of aiohttp, and requests-mock that of requests. Without this module, a test of an app's cost
would see no call, and could not fail.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..._patching import Arguments, Keywords, Wrapper
from ..._support import Target

_REPLAYER_MODULES = ("vcr.", "requests_mock.")


def wrapping_a_replayer(target: Target, wrapper: Wrapper) -> Wrapper:
    """Return a wrapper for a method that calls `target`, which first puts `wrapper` around any replayer in its place.

    We need not take `wrapper` off again. The test library drops it when it puts back the method that it found.
    """
    name = target.names.rpartition(".")[2]

    def check_for_replayer(wrapped: Any, session: object, args: Arguments, kwargs: Keywords) -> Any:
        method = getattr(type(session), name, None)
        if type(method) is FunctionType and str(method.__globals__.get("__name__")).startswith(_REPLAYER_MODULES):
            defining_class = next(base for base in type(session).__mro__ if name in vars(base))
            replayer = vars(defining_class)[name]
            setattr(defining_class, name, _wrap_method(replayer, wrapper))
        return wrapped(*args, **kwargs)

    return check_for_replayer


def _wrap_method(replayer: Any, wrapper: Wrapper) -> Callable[..., Any]:
    def method(session: object, *args: Any, **kwargs: Any) -> Any:
        bound_replayer = replayer.__get__(session, type(session))
        return wrapper(bound_replayer, session, args, kwargs)

    return method
