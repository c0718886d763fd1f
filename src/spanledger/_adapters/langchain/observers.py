"""Wrappers that begin no span, and only tell the running operation what the framework is doing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opentelemetry import context as otel_context

from ..._patching.patcher import Patches
from ..._patching.wrappers import Arguments, Keywords, Wrapper
from ..._runtime import context
from ..._runtime.operation import Operation
from ..._support.faults import contained

Op = TypeVar("Op", bound=Operation)

READING = contained("read an outcome", decides=True)

lazy_patches = Patches(())
"""For methods that every subclass overrides. Each class is patched when we first meet an instance of it."""


def argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def running(kind: type[Op]) -> Op | None:
    """The operation that the caller is directly in, if it is of this kind. Suppressed work is in none."""
    operation = otel_context.get_current().get(context.OPERATION_KEY)
    return operation if isinstance(operation, kind) and context.enabled() else None


def before(kind: type[Op], read: Callable[[Op, Any, Arguments, Keywords], None]) -> Wrapper:
    """Calls `read` with the running operation and the call's instance and arguments."""

    def wrapper(wrapped: Any, instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        with READING:
            if operation := running(kind):
                read(operation, instance, args, kwargs)
        return wrapped(*args, **kwargs)

    return wrapper
