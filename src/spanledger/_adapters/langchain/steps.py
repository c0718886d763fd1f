"""Names the middleware that makes a model call of its own, so that the call stands apart from its agent's.

A hook such as `before_model` is a node of the agent's graph, and has the middleware's name in its own. But
`wrap_model_call` and `wrap_tool_call` run inside the agent's nodes, so those are wrapped as the agent is built.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel_context

from ..._patching import Arguments, Keywords, Table, Wrapper
from ..._recorder.attribution import current_step, with_step
from ..._support import contained
from . import internals

_Hook = Callable[[Any, Any], Any]  # It takes a request, and the handler that passes the request on.

_HOOK_NODES = ("before_agent", "before_model", "after_model", "after_agent")
_NAMING = contained("name a middleware's step")


def step_of_node(node: str) -> str:
    """Return the step of a prebuilt agent's node: the middleware's name for a hook, and else the node's own."""
    middleware, _, hook = node.rpartition(".")
    if middleware and hook in _HOOK_NODES:
        return middleware
    return node


@contextmanager
def _in_step(name: str | None) -> Iterator[None]:
    token = otel_context.attach(with_step(name))
    try:
        yield
    finally:
        otel_context.detach(token)


def _named(hook: _Hook, name: str) -> _Hook:
    """Return a hook that runs in the middleware's step, and whose handler runs in the node's step again."""

    def run_hook(request: Any, handler: Any) -> Any:
        nodes_step = current_step()

        def run_handler(request: Any) -> Any:
            with _in_step(nodes_step):
                return handler(request)

        with _in_step(name):
            return hook(request, run_handler)

    return run_hook


def _named_async(hook: _Hook, name: str) -> _Hook:
    async def run_hook(request: Any, handler: Any) -> Any:
        nodes_step = current_step()

        async def run_handler(request: Any) -> Any:
            with _in_step(nodes_step):
                return await handler(request)

        with _in_step(name):
            return await hook(request, run_handler)

    return run_hook


def _naming_hooks(with_name: Callable[[_Hook, str], _Hook]) -> Wrapper:
    """Build the wrapper for a function that is given a list of hooks, and composes them into one."""

    def compose(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
        with _NAMING:
            hooks = [with_name(hook, _middleware_of(hook).name) for hook in args[0]]
            args = (hooks, *args[1:])
        return wrapped(*args, **kwargs)

    return compose


def _middleware_of(hook: _Hook) -> Any:
    """Return the middleware whose method this is. LangSmith's tracing may have wrapped the method."""
    method = inspect.unwrap(hook, stop=inspect.ismethod)
    return method.__self__


PATCHES: Table = {
    internals.COMPOSE_HOOKS: _naming_hooks(_named),
    internals.COMPOSE_ASYNC_HOOKS: _naming_hooks(_named_async),
}
