"""Wrappers that begin no span, and only tell the running operation what the framework is doing."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._support import contained
from .wrappers import Arguments, Keywords, Wrapper

H = TypeVar("H")

READING = contained("read an outcome", decides=True)


def argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def before(current: Callable[[], H | None], read: Callable[[H, Any, Arguments, Keywords], None]) -> Wrapper:
    """Calls `read` with the current handle, if there is one, and the call's instance and arguments."""

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        with READING:
            if handle := current():
                read(handle, instance, args, kwargs)
        return wrapped(*args, **kwargs)

    return wrapper
