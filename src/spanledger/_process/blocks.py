"""Keeps the context of a `with` block current for the code in that block alone, also in a generator.

A generator has no context of its own: it runs in the context of whoever steps it. So what a block in it attaches leaks
to the consumer at a `yield`, and is gone if the next step runs in another copy of the context, as under Starlette.
Python 3.11 has no hook for a `yield`. So once there is such a block, we wrap OpenTelemetry's context implementation,
and correct the context from the call stack whenever it is read.
"""

import inspect
import sys
from collections.abc import Hashable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from .._operations.jobs import withdraw_exactness
from .._operations.operation import OPERATION_KEY
from .._patching import Arguments, Keywords, Patches
from .._patching.imports import when_imported
from .._support import LOCK, Target, contained
from .._support.event_loops import current_runner
from .context import wrap_implementation

_VISIT_KEY = otel_context.create_key("spanledger.visit")
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING_METHODS = frozenset(("__enter__", "__aenter__", "enter_context", "enter_async_context"))
_FIXTURE_RUNNERS = ("_pytest.fixtures", "pytest_asyncio.", "anyio.")

_copy_probe: ContextVar[None] = ContextVar("spanledger.entered")
"""A variable that is set only for its tokens. A token works only in the copy of the context in which it was made."""
_open_blocks: dict[FrameType, tuple["_GeneratorBlock", ...]] = {}
"""The open blocks of each generator, outermost first. Each removes itself when it is left."""


class Block:
    """A `with` block in which a context is current. Making one enters it."""

    def __init__(self, context: Context) -> None:
        self._operation = context.get(OPERATION_KEY)
        self._outer_context = otel_context.get_current()
        self._probe_token = _copy_probe.set(None)
        self._token = otel_context.attach(context)

    def leave(self) -> None:
        """Restore the context that was current before the block."""
        is_abandoned = isinstance(sys.exception(), GeneratorExit)
        try:
            _copy_probe.reset(self._probe_token)
        except ValueError:
            self._leave_in_another_copy(is_abandoned)
        else:
            otel_context.detach(self._token)

    def _leave_in_another_copy(self, is_abandoned: bool) -> None:
        """Leave the block in another copy of the context than the one it was entered in, where its token fails."""
        if otel_context.get_value(OPERATION_KEY) is self._operation:
            otel_context.attach(self._outer_context)
        elif not is_abandoned:  # This copy lacks the block's context, so the block's code has run without it too.
            withdraw_exactness(self._operation)


def enter(context: Context) -> Block:
    """Make `context` current for a `with` block. Call this from the context manager that the block is entering."""
    frame = _frame_of_the_block(sys._getframe(1))
    if frame.f_code.co_flags & _GENERATOR_FLAGS:
        with contained("keep a turn in its generator"):
            return _GeneratorBlock(context, frame)
    return Block(context)


def _frame_of_the_block(frame: FrameType) -> FrameType:
    """Return the frame that has the `with` statement. The frames of context managers are passed over."""
    while frame.f_back is not None:
        belongs_to_a_manager = frame.f_code.co_name in _ENTERING_METHODS or _is_a_manager(frame, frame.f_back)
        if not belongs_to_a_manager:
            break
        frame = frame.f_back
    return frame


def _is_a_manager(frame: FrameType, caller: FrameType) -> bool:
    """Return whether this is a generator that yields to lend its context, under `@contextmanager` or as a fixture."""
    if not frame.f_code.co_flags & _GENERATOR_FLAGS:
        return False
    if caller.f_code.co_name in _ENTERING_METHODS:
        return True

    callers_module = str(caller.f_globals.get("__name__"))
    return "fixture" in caller.f_code.co_qualname and callers_module.startswith(_FIXTURE_RUNNERS)


class _Visit:
    """The time that one thread or task spends in a generator's block. A context that holds it is that block's."""

    def __init__(self, block: "_GeneratorBlock", runner: Hashable, consumer_context: Context) -> None:
        self.block = block
        self.runner = runner
        self.consumer_context = consumer_context  # The context to go back to when the generator yields.


class _GeneratorBlock(Block):
    """A `with` block in a generator. Its context is current while the generator runs, whoever steps it.

    Reading the context corrects it, which is why these methods read it and drop the result.
    """

    def __init__(self, context: Context, frame: FrameType) -> None:
        _start_following_generators()
        otel_context.get_current()  # Any blocks that are open already are entered first.

        self._context = context
        self._context_at_yield: Context | None = None
        self._visit: _Visit | None = None
        self._frame: FrameType | None = frame
        _open_blocks[frame] = (*_open_blocks.get(frame, ()), self)
        otel_context.get_current()

    def leave(self) -> None:
        frame = self._frame
        assert frame is not None
        self._frame = None

        others = tuple(block for block in _open_blocks.pop(frame) if block is not self)
        if others:
            _open_blocks[frame] = others

        otel_context.get_current()
        self._visit = None

    def resume(self, runner: Hashable, consumer_context: Context) -> Context:
        """Return the context for a step of the generator that `runner` has begun in `consumer_context`."""
        # A runner keeps its visit from step to step, since a token from an earlier step brings that visit back.
        visit = self._visit
        if visit is None or visit.runner != runner:
            visit = _Visit(self, runner, consumer_context)
            self._visit = visit
        visit.consumer_context = consumer_context

        context = self._context_at_yield or self._context
        self._context_at_yield = None
        return _with_visit(context, visit)

    def pause(self, context: Context) -> None:
        """Keep the context that the generator had when it yielded, for its next step."""
        self._context_at_yield = context


def _running_blocks() -> list[_GeneratorBlock]:
    """Return the open blocks of the generators on this call stack, innermost first."""
    blocks: list[_GeneratorBlock] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame in _open_blocks:
            blocks += reversed(_open_blocks[frame])
        frame = frame.f_back
    return blocks


def _visit_in(context: Context) -> _Visit | None:
    return context.get(_VISIT_KEY)  # type: ignore[return-value]


def _with_visit(context: Context, visit: _Visit | None) -> Context:
    """Return a copy of the context that holds this visit, or none."""
    entries = {**context, _VISIT_KEY: visit}
    if visit is None:
        del entries[_VISIT_KEY]
    return Context(entries)


class _GeneratorFollowingImplementation:
    """A wrapper around the context implementation, which enters and leaves generators' blocks as the call stack does.

    It is never removed, as a thread may hold a block's context long after another thread has closed the generator.
    """

    def __init__(self, implementation: Any) -> None:
        self._implementation = implementation

    def attach(self, context: Context) -> object:
        """Give the context the current visit, so that it is not corrected away.

        It then belongs to a block if it is attached in that block, and not otherwise.
        """
        visit = _visit_in(self.get_current())
        if _visit_in(context) is not visit:
            context = _with_visit(context, visit)
        return self._implementation.attach(context)

    def detach(self, token: object) -> None:
        self.get_current()  # The generator may have been left or resumed since the context was last read.
        self._implementation.detach(token)

    def get_current(self) -> Context:
        context: Context = self._implementation.get_current()
        if not _open_blocks and _VISIT_KEY not in context:
            return context

        running = _running_blocks()
        visit = _visit_in(context)
        if not running and visit is None:
            return context
        if running and visit is not None and visit.block is running[0]:
            return context

        corrected = _corrected(context, running)
        if corrected is not context:
            self._implementation.attach(corrected)
        return corrected


def _corrected(context: Context, running: list[_GeneratorBlock]) -> Context:
    """Leave the blocks whose generators have yielded, enter the innermost running block, and return that context."""
    runner = current_runner()

    # Only this runner's own visits end here. A task that a block has started has the block's context too, and keeps it.
    visit = _visit_in(context)
    while visit is not None and visit.runner == runner and visit.block not in running:
        visit.block.pause(context)
        context = visit.consumer_context
        visit = _visit_in(context)

    if running and (visit is None or visit.block is not running[0]):
        context = running[0].resume(runner, context)
    return context


def _correct_first(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Correct the context before a function that copies it without asking OpenTelemetry."""
    otel_context.get_current()
    return wrapped(*args, **kwargs)


def _patch_uvloop(uvloop: Any) -> None:
    with contained("patch a library"):
        for name in ("create_task", "call_soon_threadsafe"):
            # The base class that defines the method is immutable, so we wrap a copy on the subclass.
            setattr(uvloop.Loop, name, getattr(uvloop.Loop, name))
            _PATCHES.wrap(uvloop.Loop, name, _correct_first)


def _start_following_generators() -> None:
    """Install the hooks of this module, once."""
    with LOCK:
        if _PATCHES.active:
            return
        wrap_implementation(_GeneratorFollowingImplementation)
        _PATCHES.apply()
    when_imported("uvloop", _patch_uvloop)


_LOST = "a task that is started in or beside a generator's turn can have the wrong turn"
_PATCHES = Patches({
    Target("asyncio", "BaseEventLoop.create_task BaseEventLoop.call_soon_threadsafe to_thread", _LOST): _correct_first,
})  # fmt: skip
