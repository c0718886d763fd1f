"""Traces the calls of a framework's tools."""

import sys
from typing import TypeVar

from ..._patching import Patches, Wrapper
from ..._recorder import RunHandle, ToolHandle
from ..._support import Target
from ..._support.classes import subclasses_of
from ..._support.targets import owner_of

ToolHandleT = TypeVar("ToolHandleT", bound=ToolHandle)

override_patches = Patches({})
"""The patches that `wrap_overrides` has made. They have no table, as the classes are known only once a run begins."""


def begin_tool_call(
    handle_class: type[ToolHandleT], name: str, call_id: str | None, arguments: object, *, is_apps_name: bool = True
) -> ToolHandleT | None:
    """Return the handle for a call of a framework's tool, or None if the call is not to be traced.

    A call outside any run is not traced. Nor is one that a tool only passes on to its base class or a delegate.

    Args:
        handle_class: `ToolHandle`, or a subclass that reads the framework's results.
        name: The tool's name, as the model knows it.
        call_id: The id that the model gave the call, or None if the framework does not pass it on.
        arguments: The call's arguments, for content capture.
        is_apps_name: False for a name that the model wrote, and that the framework knows no tool by.
    """
    outer = ToolHandle.current()
    if outer:
        is_same_call = outer.call_id == call_id if call_id else outer.name == name
        if is_same_call:
            return None
    if not RunHandle.is_inside():
        return None
    return handle_class("framework", name, call_id, arguments, is_apps_name=is_apps_name)


def wrap_overrides(method: Target, wrapper: Wrapper) -> None:
    """Wrap a base class's method in every subclass that overrides it.

    Call this as each run begins, because an app can define a new class of tool at any time.
    """
    base = owner_of(sys.modules.get(method.module), method.names)
    if not isinstance(base, type):
        return

    name = method.names.rpartition(".")[2]
    for subclass in subclasses_of(base):
        if name in vars(subclass):
            override_patches.wrap(subclass, name, wrapper)
