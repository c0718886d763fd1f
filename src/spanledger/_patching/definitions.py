"""Runs a function as soon as a module that is still running has defined a name.

A script defines its functions and calls them in one go, so no import hook comes in between. Only a trace function does.
Ours is set just until the definition has run, because Python is slower meanwhile. It passes every event on to a
debugger's or a coverage tool's trace function, and then puts that back.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .._support import contained

Namespace = dict[str, Any]

_SCRIPT_NAMES = ("__main__", "__mp_main__")  # A child of `multiprocessing` runs the script under the second name.
_START_UP_MODULES = ("site", "runpy")
_STORES = ("STORE_NAME", "STORE_GLOBAL")
_WATCHING = contained("wait for a function to be defined")


def when_defined(namespace: Namespace, name: str, hook: Callable[[bool], None]) -> None:
    """Call `hook` when a module has given `name` a value, or at once if this thread is not in the midst of the module.

    The hook is called again for as long as the module may give it another. Its argument is True the last time.
    """
    for frame in _running_modules():
        if frame.f_globals is namespace:
            definition = _Definition(frame, name, hook)
            if not definition.is_over():
                if name in namespace:
                    hook(False)
                _tracer.watch(definition)
                return
    hook(True)


def scripts() -> list[Namespace]:
    """Return the namespace of the process's script, and that of any other script that this thread is in."""
    found = [frame.f_globals for frame in _running_modules() if _is_script(frame)]
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    if main is not None and not any(namespace is main for namespace in found):
        found.append(main)
    return found


def is_before_script() -> bool:
    """Return whether Python is still starting up, and has yet to run the first line of its script."""
    if not sys.orig_argv or any(_is_script(frame) for frame in _running_modules()):
        return False  # A program that embeds Python has no such arguments, and may never run a script.
    return any(frame.f_globals.get("__name__") in _START_UP_MODULES for frame in _frames())


def when_script_starts(hook: Callable[[Namespace], None]) -> None:
    """Call `hook` with the script's namespace just before its first line. Use this only if `is_before_script()`."""
    _tracer.await_script(hook)


def stop_waiting() -> None:
    """Forget the hooks that this thread has not yet called."""
    _tracer.stop()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _running_modules() -> Iterator[FrameType]:
    return (frame for frame in _frames() if frame.f_code.co_name == "<module>")


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _SCRIPT_NAMES


class _Definition:
    """A name that a running module is expected to define, and the hook that waits for it."""

    def __init__(self, frame: FrameType, name: str, hook: Callable[[bool], None]) -> None:
        self.frame = frame
        self.name = name
        self.hook = hook

        self._last_line = -1
        self._last_offset = -1
        for instruction in dis.get_instructions(frame.f_code):
            if instruction.opname in _STORES and instruction.argval == name and instruction.positions:
                self._last_line = max(self._last_line, instruction.positions.lineno or 0)
                self._last_offset = instruction.offset

    def is_over(self) -> bool:
        """Return whether the module is past the last statement that defines the name, or has no such statement."""
        if self._last_offset < 0:
            return True
        # Neither measure is enough. A statement can span lines, and the code of an `except` block comes after all else.
        is_past_line = (self.frame.f_lineno or 0) > self._last_line
        return is_past_line and (self.name in self.frame.f_globals or self.frame.f_lasti > self._last_offset)


class _Tracer(threading.local):
    """One thread's trace function, which is set while any hook is waiting."""

    def __init__(self) -> None:
        self._script_hooks: list[Callable[[Namespace], None]] = []
        self._definitions: list[_Definition] = []
        self._is_set = False
        self._others: Any = None  # the trace function that ours has replaced
        self._others_by_frame: dict[FrameType, Any] = {}  # the same for each frame that we watch

    def await_script(self, hook: Callable[[Namespace], None]) -> None:
        self._script_hooks.append(hook)
        self._start()

    def watch(self, definition: _Definition) -> None:
        self._definitions.append(definition)
        frame = definition.frame
        if frame not in self._others_by_frame:
            self._others_by_frame[frame] = frame.f_trace
            frame.f_trace = self._on_line
        self._start()

    def stop(self) -> None:
        """Forget all hooks, and put back the trace functions that ours have replaced."""
        self._script_hooks.clear()
        self._definitions.clear()
        while self._others_by_frame:
            frame, others = self._others_by_frame.popitem()
            if frame.f_trace == self._on_line:
                frame.f_trace = others

        if sys.gettrace() == self._on_call:
            sys.settrace(self._others)
        self._is_set = False
        self._others = None

    def _start(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._others = sys.gettrace()
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        """Handle the start of any function or module, and return the trace function for its lines, or None."""
        frames_tracer = None
        if self._others is not None:
            frames_tracer = self._others(frame, event, argument)
            if self._is_set and sys.gettrace() is self._others:  # That of coverage.py sets itself again.
                sys.settrace(self._on_call)

        if self._script_hooks and _is_script(frame):
            frame.f_trace = frames_tracer
            while self._script_hooks:
                hook = self._script_hooks.pop(0)
                with _WATCHING:
                    hook(frame.f_globals)
            self._stop_if_idle()
            return frame.f_trace
        return frames_tracer

    def _on_line(self, frame: FrameType, event: str, argument: object) -> None:
        """Handle an event in the body of a module that we watch."""
        others = self._others_by_frame.get(frame)
        if others is not None:
            self._others_by_frame[frame] = others(frame, event, argument) or others

        for definition in [definition for definition in self._definitions if definition.frame is frame]:
            is_over = event == "return" or definition.is_over()
            if is_over:
                self._definitions.remove(definition)
            if definition.name in frame.f_globals or (is_over and event != "return"):
                with _WATCHING:
                    definition.hook(is_over)
        self._stop_if_idle()

    def _stop_if_idle(self) -> None:
        if not self._script_hooks and not self._definitions:
            self.stop()


_tracer = _Tracer()
