"""Traces one of the app's functions by replacing its code, so that the function itself stays the same object.

A wrapper that is put under a function's name misses every reference that was taken earlier: by `from x import f`, by a
web framework's decorator, or in a table of handlers. It also keeps those references from being pickled.

The new code has the function's kind and parameters, and only passes its arguments on to a traced copy of the function.
"""

import ast
import inspect
from collections.abc import AsyncGenerator, Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from .._support.relaying import first_step
from .decorators import decorate
from .wrappers import Begin

_PLACEHOLDER = "spanledger's traced copy"

# Code can be given only to a function with as many free variables, so the outer function declares those.
_SOURCE = """
def enclosing({free_variables}):
    {keyword} forward({parameters}):
        {nonlocal_statement}
        _spanledger_copy = {placeholder!r}
        {body}
"""
_FUNCTION_BODY = "return _spanledger_copy({arguments})"
_COROUTINE_BODY = "return await _spanledger_copy({arguments})"
_GENERATOR_BODY = "return (yield from _spanledger_copy({arguments}))"
_ASYNC_GENERATOR_BODY = """_spanledger_relay = _spanledger_copy({arguments})
        while await _spanledger_relay.advance():
            try:
                _spanledger_relay.send((yield _spanledger_relay.item))
            except BaseException as _spanledger_error:
                _spanledger_relay.throw(_spanledger_error)"""


def trace_in_place(function: FunctionType, begin: Begin) -> Callable[[], None]:
    """Trace each call of a function with the handle that `begin` makes. Return a function that undoes this.

    `begin` gets no instance. The `self` of a method is the first of its `args`.
    """
    own_code = function.__code__
    plain = FunctionType(own_code, function.__globals__, function.__name__, None, function.__closure__)
    plain.__qualname__ = function.__qualname__

    untraced: Callable[..., Any] = plain
    traced: Callable[..., Any] = decorate(plain, begin)
    if own_code.co_flags & inspect.CO_ASYNC_GENERATOR:
        untraced = partial(_Relay, untraced)
        traced = partial(_Relay, traced)

    copy = _TracedCopy(traced)
    copy.untraced = untraced
    forwarding_code = _forwarding_code(own_code, copy)
    function.__code__ = forwarding_code

    def undo() -> None:
        if function.__code__ is forwarding_code:  # A reloader may have replaced it since.
            function.__code__ = own_code

    return undo


class _TracedCopy(partial[Any]):
    """What the new code calls. It is pickled untraced, as cloudpickle sends a script's functions with their code."""

    untraced: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.untraced,)


class _Relay:
    """Steps through an async generator on behalf of another, since Python has no `async yield from`."""

    item: Any = None

    def __init__(self, function: Callable[..., AsyncGenerator[Any, Any]], /, *args: Any, **kwargs: Any) -> None:
        self._items = function(*args, **kwargs)
        self._resume: Any = first_step
        self._passed_in: Any = self._items  # the argument for `_resume`

    async def advance(self) -> bool:
        """Put the generator's next item in `item`. Return False if it has no more."""
        try:
            self.item = await self._resume(self._passed_in)
        except StopAsyncIteration:
            return False
        finally:
            self._passed_in = None  # An exception would refer to itself through this object.
        return True

    def send(self, value: object) -> None:
        self._resume = self._items.asend
        self._passed_in = value

    def throw(self, error: BaseException) -> None:
        self._resume = self._items.athrow
        self._passed_in = error


def _forwarding_code(code: CodeType, copy: _TracedCopy) -> CodeType:
    """Return code that looks like `code` to whoever inspects it, and that only calls `copy`."""
    tree = ast.parse(_forwarding_source(code))
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr | ast.excepthandler):  # A traceback then shows the definition's line.
            node.lineno = node.end_lineno = 1
            node.col_offset = node.end_col_offset = 0

    enclosing = _inner_code(compile(tree, code.co_filename, "exec", dont_inherit=True))
    forward = _inner_code(enclosing)
    return forward.replace(
        co_consts=tuple(copy if constant == _PLACEHOLDER else constant for constant in forward.co_consts),
        co_flags=forward.co_flags | (code.co_flags & inspect.CO_ITERABLE_COROUTINE),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=code.co_firstlineno,
    )


def _forwarding_source(code: CodeType) -> str:
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        body = _ASYNC_GENERATOR_BODY
    elif code.co_flags & inspect.CO_COROUTINE:
        body = _COROUTINE_BODY
    elif code.co_flags & inspect.CO_GENERATOR:
        body = _GENERATOR_BODY
    else:
        body = _FUNCTION_BODY

    parameters, arguments = _parameters_and_arguments(code)
    free_variables = ", ".join(code.co_freevars)
    return _SOURCE.format(
        free_variables=free_variables,
        keyword="async def" if body in (_ASYNC_GENERATOR_BODY, _COROUTINE_BODY) else "def",
        parameters=", ".join(parameters),
        nonlocal_statement=f"nonlocal {free_variables}" if free_variables else "pass",
        placeholder=_PLACEHOLDER,
        body=body.format(arguments=", ".join(arguments)),
    )


def _parameters_and_arguments(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the source of each of a function's parameters, and of the arguments that pass them all on.

    Default values are left out, as they belong to the function and not to its code.
    """
    names, rest, keywords = inspect.getargs(code)
    positional = names[: code.co_argcount]
    keyword_only = names[code.co_argcount :]

    parameters = list(positional)
    arguments = list(positional)
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")

    if rest:
        parameters.append(f"*{rest}")
        arguments.append(f"*{rest}")
    elif keyword_only:
        parameters.append("*")

    for name in keyword_only:
        parameters.append(name)
        arguments.append(f"{name}={name}")

    if keywords:
        parameters.append(f"**{keywords}")
        arguments.append(f"**{keywords}")
    return parameters, arguments


def _inner_code(code: CodeType) -> CodeType:
    """Return the code of the one function that `code` defines."""
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))
