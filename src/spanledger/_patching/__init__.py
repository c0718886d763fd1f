"""Puts wrappers on the functions of libraries and of the app.

`wrappers.py` builds a wrapper for each kind of function. `patcher.py` applies a table of wrappers to a library, once
`imports.py` has seen the app import it. `decorators.py` puts the same wrappers on the app's own functions.
"""

from .patcher import Patches, Table
from .wrappers import (
    READING_OUTCOME,
    Arguments,
    Keywords,
    Wrapper,
    argument,
    async_context_manager,
    async_generator,
    before,
    calls,
    context_manager,
    coroutine,
    function,
    generator,
    streams,
    with_argument,
)

__all__ = [
    "READING_OUTCOME",
    "Arguments",
    "Keywords",
    "Patches",
    "Table",
    "Wrapper",
    "argument",
    "async_context_manager",
    "async_generator",
    "before",
    "calls",
    "context_manager",
    "coroutine",
    "function",
    "generator",
    "streams",
    "with_argument",
]
