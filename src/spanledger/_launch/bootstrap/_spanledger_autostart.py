"""Starts tracing when a process first needs it, so that a Python child which uses no model loads next to nothing.

That is just before it imports one of `PACKAGES`, or does something after which tracing could not start whole:

- It starts a thread. Only the main thread can set a SIGTERM handler, and other threads would race with the patching.
- It gives up root, after which it may no longer read the settings or open the trace file.
"""

import atexit
import os
import sys
import threading

TYPE_CHECKING = False  # Importing `typing` would cost as much as all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

# fmt: off
PACKAGES = frozenset([
    # Those that we patch.
    "openai", "anthropic", "groq", "litellm", "langchain", "langchain_classic", "langchain_core", "langgraph",
    "agents", "autogen_agentchat", "autogen_core", "crewai", "google.adk", "llama_index", "pydantic_ai", "smolagents",
    "strands", "workflows", "aiobotocore", "aiohttp", "botocore", "httpx", "httpx2", "requests", "websockets",
    # Those with which the app makes spans. pytest loads spanledger through an import hook that goes ahead of ours.
    "opentelemetry", "spanledger", "_pytest",
    # Those that replace the threads and locks of which we need the real ones.
    "eventlet", "gevent",
    # One that we import as we start. It imports OpenTelemetry half-way through, when we could not use it yet.
    "redis",
])
# fmt: on
_GIVING_UP_ROOT = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_SETTINGS = ("SPANLEDGER_", "_SPANLEDGER_", "OTEL_")


def install() -> None:
    if "spanledger" not in sys.modules and _find("spanledger", None) is None:
        _say_untraced("spanledger is not installed there")
        return
    _mark_started()
    autostart = _Autostart()
    if PACKAGES.isdisjoint(sys.modules):
        autostart.wait()
    else:
        autostart.start()


class _Autostart:
    """An import hook that starts tracing once, with the settings and the path that the process began with."""

    def __init__(self) -> None:
        self._waiting = True
        self._settings, self._path = _settings(), sys.path[:]
        self._at_exit: Callable[[], None] = lambda: None
        atexit.register(lambda: self._at_exit())  # now, so that it runs after all of the app's handlers

    def wait(self) -> None:
        sys.meta_path.insert(0, self)
        self._start_before(threading.Thread, "start")
        for name in _GIVING_UP_ROOT if hasattr(os, "geteuid") and os.geteuid() == 0 else ():
            if hasattr(os, name):
                self._start_before(os, name)

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        """Python holds its global import lock here, so the work is left to the loader."""
        spec = _find(name, path) if self._waiting and name in PACKAGES else None
        if spec is not None:
            spec.loader = _StartingLoader(spec.loader, self.start)  # type: ignore[assignment]
        return spec

    def start(self) -> None:
        if not self._waiting:
            return
        self._waiting = False
        settings, path = _settings(), sys.path[:]
        try:
            _use(self._settings, self._path)
            from spanledger._launch.start import start

            self._at_exit = start() or self._at_exit
        except Exception as error:
            _say_untraced(repr(error))
        finally:
            _use(settings, path)

    def _start_before(self, owner: object, name: str) -> None:
        from functools import wraps  # `threading` has loaded it, except on the newest Pythons.

        original = getattr(owner, name)

        @wraps(original)
        def starting(*args: "Any", **kwargs: "Any") -> "Any":
            self.start()
            return original(*args, **kwargs)

        starting.__module__ = getattr(owner, "__module__", "os")  # so that it pickles by its name
        setattr(owner, name, starting)


class _StartingLoader:
    """Stands in for a package's loader until the package is about to be loaded."""

    def __init__(self, loader: "Any", start: "Callable[[], None]") -> None:
        self._loader, self._start = loader, start

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        """For a caller that has kept this loader. An `import` goes to the real one."""
        self._loader.exec_module(module)

    def create_module(self, spec: "Any") -> "Any":
        from importlib.util import find_spec

        self._start()
        # Found again, as our patches now wait for it. If starting has imported it, that module is the one to keep.
        spec.loader = self._loader = getattr(find_spec(spec.name), "loader", self._loader)
        return sys.modules.get(spec.name) or (spec.loader and spec.loader.create_module(spec))


def _find(name: str, path: "Any") -> "ModuleSpec | None":
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    ours = [at + 1 for at, finder in enumerate(finders) if isinstance(finder, _Autostart)]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders[max(ours, default=0) :])), None)


def _settings() -> "dict[str, str]":
    return {name: os.environ[name] for name in os.environ if name.startswith(_SETTINGS)}


def _use(settings: "dict[str, str]", path: "list[str]") -> None:
    for name in _settings():
        del os.environ[name]
    os.environ.update(settings)
    sys.path[:] = path


def _mark_started() -> None:
    """Any content of the run's marker file says that. It is gone if this process has outlived the command."""
    try:
        markers = os.open(os.environ["_SPANLEDGER_MARKERS"], os.O_WRONLY | os.O_APPEND)
        with open(markers, "ab", buffering=0) as file:
            if not file.tell():
                file.write(b"started\n")
    except (KeyError, OSError):
        pass


def _say_untraced(cause: str) -> None:
    sys.stderr.write("spanledger: " + sys.executable + " runs untraced and with no budget: " + cause + ".\n")
