"""Keeps the context of a `with` block current for the code in that block alone, also in a generator.

A generator has no context of its own: it runs in that of whoever steps it. So what a block in it attaches leaks to
the consumer at a `yield`, and is gone if the next step runs in another copy of the context, as under Starlette.
Python 3.11 has no hook for a `yield`. So once there is such a block, we stand before OpenTelemetry's context, and
put it right from the call stack whenever it is read.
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
from .context import stand_before

_VISIT_KEY = otel_context.create_key("spanledger.visit")
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = frozenset(("__enter__", "__aenter__", "enter_context", "enter_async_context"))
_FIXTURE_RUNNERS = ("_pytest.fixtures", "pytest_asyncio.", "anyio.")

_entered: ContextVar[None] = ContextVar("spanledger.entered")  # Its tokens tell one copy of the context from another.
_open: dict[FrameType, tuple["_GeneratorBlock", ...]] = {}
"""The open blocks of each generator, outermost first. Each removes itself when it is left."""


class Block:
    """A `with` block in which a context is current."""

    def __init__(self, context: Context) -> None:
        self._operation = context.get(OPERATION_KEY)
        self._outer = otel_context.get_current()
        self._entry = _entered.set(None)
        self._token = otel_context.attach(context)

    def leave(self) -> None:
        is_abandoned = isinstance(sys.exception(), GeneratorExit)
        try:
            _entered.reset(self._entry)
        except ValueError:
            self._leave_elsewhere(is_abandoned)
        else:
            otel_context.detach(self._token)

    def _leave_elsewhere(self, is_abandoned: bool) -> None:
        """A context manager can be left in another copy of the context, where its token does not work."""
        if otel_context.get_value(OPERATION_KEY) is self._operation:
            otel_context.attach(self._outer)
        elif not is_abandoned:  # The block's code has not run in our context either.
            withdraw_exactness(self._operation)


def enter(context: Context) -> Block:
    """Make `context` current for the `with` block that the caller is being entered for."""
    frame = _frame_of_the_block(sys._getframe(1))
    if frame.f_code.co_flags & _GENERATOR:
        with contained("keep a turn in its generator"):
            return _GeneratorBlock(context, frame)
    return Block(context)


def _frame_of_the_block(frame: FrameType) -> FrameType:
    """Return the frame that stays in the block. A context manager's own frames are passed over."""
    while frame.f_back is not None and (frame.f_code.co_name in _ENTERING or _is_a_manager(frame, frame.f_back)):
        frame = frame.f_back
    return frame


def _is_a_manager(frame: FrameType, driver: FrameType) -> bool:
    """Whether a generator yields in order to lend its context, as under `@contextmanager` or as a test's fixture."""
    if not frame.f_code.co_flags & _GENERATOR:
        return False
    if driver.f_code.co_name in _ENTERING:
        return True
    return "fixture" in driver.f_code.co_qualname and str(driver.f_globals.get("__name__")).startswith(_FIXTURE_RUNNERS)


class _Visit:
    """One thread's or task's stay in a generator's block. A context that has it is the block's."""

    def __init__(self, block: "_GeneratorBlock", runner: Hashable, consumers: Context) -> None:
        self.block = block
        self.runner = runner
        self.consumers = consumers  # the context to go back to


class _GeneratorBlock(Block):
    """A `with` block in a generator. Its context is current while the generator runs, whoever steps it."""

    def __init__(self, context: Context, frame: FrameType) -> None:
        _start_following()
        otel_context.get_current()  # Any blocks that are open already are entered first.
        self._context = context
        self._paused_in: Context | None = None  # what the generator had made of it when it last yielded
        self._visit: _Visit | None = None
        self._frame: FrameType | None = frame
        _open[frame] = (*_open.get(frame, ()), self)
        otel_context.get_current()

    def leave(self) -> None:
        frame = self._frame
        assert frame is not None
        self._frame = None
        others = tuple(block for block in _open.pop(frame) if block is not self)
        if others:
            _open[frame] = others
        otel_context.get_current()
        self._visit = None

    def resume(self, runner: Hashable, consumers: Context) -> Context:
        """Return the context for a step that was begun in `consumers`."""
        visit = self._visit
        if visit is None or visit.runner != runner:
            visit = self._visit = _Visit(self, runner, consumers)
        visit.consumers = consumers  # The same visit, as a token from an earlier step brings that one back.
        context = self._paused_in or self._context
        self._paused_in = None
        return _with_visit(context, visit)

    def pause(self, context: Context) -> None:
        self._paused_in = context


def _running_blocks() -> list[_GeneratorBlock]:
    """Return the open blocks of the generators on this call stack, innermost first."""
    blocks: list[_GeneratorBlock] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame in _open:
            blocks += reversed(_open[frame])
        frame = frame.f_back
    return blocks


def _visit_in(context: Context) -> _Visit | None:
    return context.get(_VISIT_KEY)  # type: ignore[return-value]


def _with_visit(context: Context, visit: _Visit | None) -> Context:
    entries = {**context, _VISIT_KEY: visit}
    if visit is None:
        del entries[_VISIT_KEY]
    return Context(entries)


class _FollowingGenerators:
    """Stands before the context's implementation, and enters and leaves generators' blocks as the call stack does.

    It stays once it is there, as a thread may hold a block's context long after another has closed the generator.
    """

    def __init__(self, implementation: Any) -> None:
        self._implementation = implementation

    def attach(self, context: Context) -> object:
        """What is attached on purpose stays: it is the block's if it is attached in the block, and not otherwise."""
        visit = _visit_in(self.get_current())
        if _visit_in(context) is not visit:
            context = _with_visit(context, visit)
        return self._implementation.attach(context)

    def detach(self, token: object) -> None:
        self.get_current()  # The generator may have been left or resumed since the context was last read.
        self._implementation.detach(token)

    def get_current(self) -> Context:
        context: Context = self._implementation.get_current()
        if not _open and _VISIT_KEY not in context:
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
    runner = current_runner()
    visit = _visit_in(context)
    # A task that the block has started has its context too, and keeps it.
    while visit is not None and visit.runner == runner and visit.block not in running:
        visit.block.pause(context)
        context = visit.consumers
        visit = _visit_in(context)
    if running and (visit is None or visit.block is not running[0]):
        context = running[0].resume(runner, context)
    return context


def _correct_first(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """Wrap a function that copies the context, which it does without asking OpenTelemetry."""
    otel_context.get_current()
    return wrapped(*args, **kwargs)


def _patch_uvloop(uvloop: Any) -> None:
    with contained("patch a library"):
        for name in ("create_task", "call_soon_threadsafe"):
            setattr(uvloop.Loop, name, getattr(uvloop.Loop, name))  # The base class that defines it is immutable.
            _PATCHES.wrap(uvloop.Loop, name, _correct_first)


def _start_following() -> None:
    with LOCK:
        if _PATCHES.active:
            return
        stand_before(_FollowingGenerators)
        _PATCHES.apply()
    when_imported("uvloop", _patch_uvloop)


_LOST = "a task that is started in or beside a generator's turn can have the wrong turn"
_PATCHES = Patches({
    Target("asyncio", "BaseEventLoop.create_task BaseEventLoop.call_soon_threadsafe to_thread", _LOST): _correct_first,
})  # fmt: skip
