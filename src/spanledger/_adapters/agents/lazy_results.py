"""Recognises a result whose work is still to come, such as a streaming response, and runs none of the app's code."""

import contextlib
import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any

# Each kind of work has its frame under another name. The frame is None once the work is over.
_FRAME_ATTRIBUTES: dict[type, str] = {
    GeneratorType: "gi_frame",
    AsyncGeneratorType: "ag_frame",
    CoroutineType: "cr_frame",
}

# `__enter__` is left out, as finished results have it too: a web framework's response, for one.
_METHODS_THAT_DO_WORK = ("__iter__", "__aiter__", "__await__", "__aenter__")


def wrap_held_work(result: object, wrap: Callable[[Any], Any]) -> bool:
    """Replace the one generator or coroutine that a result holds with what `wrap` makes of it.

    Return False, and change nothing, if the result holds none or several.
    """
    if _is_from_contextlib(result):  # Its work is done in the `with` block, and not in its generator.
        return False

    attributes = _attributes_of(result)
    names = [name for name, value in attributes.items() if _is_unfinished_work(value)]
    if len(names) != 1:
        return False

    name = names[0]
    attributes[name] = wrap(attributes[name])
    return True


def is_lazy(result: object) -> bool:
    """Return whether a result seems to do its work only when the app iterates, awaits or enters it."""
    if _is_from_contextlib(result):
        return True

    results_class = type(result)
    is_collection = inspect.getattr_static(results_class, "__len__", None) is not None
    if is_collection:
        return False

    for name in _METHODS_THAT_DO_WORK:
        method = inspect.getattr_static(results_class, name, None)
        # Every pydantic model can be iterated, for its fields.
        if type(method) is FunctionType and not str(method.__module__).startswith("pydantic."):
            return True
    return False


def _is_from_contextlib(result: object) -> bool:
    return type(result).__module__ == contextlib.__name__


def _attributes_of(result: object) -> dict[str, Any]:
    """Return the dict that holds an object's own attributes, or an empty one if it has none that we can change."""
    try:
        attributes = object.__getattribute__(result, "__dict__")
    except AttributeError:
        return {}
    if type(attributes) is not dict:
        return {}
    return attributes


def _is_unfinished_work(value: object) -> bool:
    frame_attribute = _FRAME_ATTRIBUTES.get(type(value))
    return frame_attribute is not None and getattr(value, frame_attribute) is not None
