"""Starts tracing when a process first needs it, so that a Python child which uses no model loads next to nothing.

That is just before it imports one of `PACKAGES`, or does something after which tracing could not start whole:

- It starts a thread. Only the main thread can set a SIGTERM handler, and other threads would race with the patching.
- It gives up root, after which it may no longer read the settings or open the trace file.
- It starts a process with an environment that lacks our variables, which may have to be given them.
"""

import _signal  # type: ignore[import-not-found]
import _thread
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
    "mcp",
    # Those with which the app makes spans. pytest loads spanledger through an import hook that goes ahead of ours.
    "opentelemetry", "spanledger", "_pytest",
    # Those that replace the threads and locks of which we need the real ones.
    "eventlet", "gevent",
    # One that we import as we start. It imports OpenTelemetry half-way through, when we could not use it yet.
    "redis",
])
# fmt: on
_GIVING_UP_ROOT = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_FAMILY = "_SPANLEDGER_FAMILY"
_SETTINGS = ("SPANLEDGER_", "_SPANLEDGER_", "OTEL_")
# OpenTelemetry reads these once, as it loads. That may be at our start, and it must then see what the app has set.
_THE_APPS_SETTINGS = (
    "OTEL_PROPAGATORS",
    "OTEL_PYTHON_CONTEXT",
    "OTEL_PYTHON_METER_PROVIDER",
    "OTEL_PYTHON_TRACER_PROVIDER",
)


def install() -> None:
    if "spanledger" not in sys.modules and _find("spanledger", None) is None:
        _note_untraced("spanledger is not installed there")
        return
    _mark_started()
    _keep_simulated_signals_from_our_handler()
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
        self._finding: set[str] = set()  # Another hook may ask every finder in its turn, and so this one again.
        self.run_hooks: Callable[[str, Any], None] = lambda name, module: None
        self._at_exit: Callable[[], None] = lambda: None
        atexit.register(lambda: self._at_exit())  # now, so that it runs after all of the app's handlers

    def wait(self) -> None:
        # `warnings` passes over frames with such a file name, so a package's warning still points at the app's import.
        load = _StartingLoader.exec_module
        load.__code__ = load.__code__.replace(co_filename="<spanledger, as importlib._bootstrap>")
        sys.meta_path.insert(0, self)
        self._start_before(threading.Thread, "start")
        for name in _GIVING_UP_ROOT if hasattr(os, "geteuid") and os.geteuid() == 0 else ():
            if hasattr(os, name):
                self._start_before(os, name)
        if "subprocess" in sys.modules:
            self._watch_environments(sys.modules["subprocess"])

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        """Python holds its global import lock here, so the work is left to the loader."""
        if not self._waiting or (name not in PACKAGES and name != "subprocess") or name in self._finding:
            return None
        try:
            self._finding.add(name)
            spec = _find(name, path)
        finally:
            self._finding.discard(name)
        if spec is not None:
            spec.loader = _StartingLoader(spec.loader, name, self)  # type: ignore[assignment]
        return spec

    def start(self) -> None:
        if not self._waiting:
            return
        self._waiting = False
        settings, path = _settings(), sys.path[:]
        try:
            _use(self._settings, self._path)
            from spanledger._launch.start import start
            from spanledger._patching.imports import run_hooks

            self.run_hooks = run_hooks
            self._at_exit = start() or self._at_exit
        except Exception as error:
            _note_untraced(repr(error))
        finally:
            _use(settings, path)

    def imported(self, name: str, module: "Any") -> None:
        if name == "subprocess":
            self._watch_environments(module)
        self.run_hooks(name, module)

    def _watch_environments(self, subprocess: "Any") -> None:
        from functools import wraps

        original = subprocess.Popen.__init__

        @wraps(original)
        def __init__(*args: "Any", **kwargs: "Any") -> "Any":
            env: Any = kwargs.get("env")
            if self._waiting and _FAMILY not in (map(str, env) if hasattr(env, "keys") else os.environ):
                self.start()
                return vars(popen)["__init__"].__get__(args[0])(*args[1:], **kwargs)  # as tracing has wrapped it
            return original(*args, **kwargs)

        popen = subprocess.Popen
        popen.__init__ = __init__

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
    """Stands in for a package's loader until the package is loaded, and starts tracing just before that."""

    def __init__(self, loader: "Any", name: str, autostart: _Autostart) -> None:
        self._loader = loader
        self._name = name
        self._autostart = autostart
        self._imported: Any = None  # the package, if starting has imported it

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        """Return the real loader's class, as some import hooks act only on a `SourceFileLoader`."""
        return self._loader.__class__

    def create_module(self, spec: "Any") -> "Any":
        imported_before = self._name in sys.modules
        if self._name in PACKAGES:
            self._autostart.start()
        if not imported_before and self._name in sys.modules:
            self._imported = sys.modules[self._name]
            self._loader = self._imported.__spec__.loader
            return self._imported
        if self._loader is None:  # A namespace package has none, and Python makes one for it.
            spec.loader = None
            return None
        return self._loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = self._loader
        if self._loader is not None and module is not self._imported:
            self._loader.exec_module(module)
            self._autostart.imported(self._name, module)


def _find(name: str, path: "Any") -> "ModuleSpec | None":
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    ours = [at + 1 for at, finder in enumerate(finders) if isinstance(finder, _Autostart)]
    return next(filter(None, (finder.find_spec(name, path) for finder in finders[max(ours, default=0) :])), None)


def _settings() -> "dict[str, str]":
    names = [name for name in os.environ if name.startswith(_SETTINGS) and name not in _THE_APPS_SETTINGS]
    return {name: os.environ[name] for name in names}


def _use(settings: "dict[str, str]", path: "list[str]") -> None:
    for name in _settings():
        del os.environ[name]
    os.environ.update(settings)
    sys.path[:] = path


def _keep_simulated_signals_from_our_handler() -> None:
    """`_thread.interrupt_main` does nothing for a signal with no handler, and so must not run ours for SIGTERM.

    It is wrapped this early because the app may import it by name before tracing starts.
    """
    original = _thread.interrupt_main

    def interrupt_main(*signum: "Any") -> None:
        if not signum or callable(_signal.getsignal(*signum)):  # Once we have a handler, this hides it.
            original(*signum)

    interrupt_main.__module__ = "_thread"  # so that it pickles by its name
    interrupt_main.__qualname__ = "interrupt_main"
    _thread.interrupt_main = interrupt_main


def _mark_started() -> None:
    """Any content of the run's marker file says that."""
    _append("_SPANLEDGER_MARKERS", "started", max_bytes=1)


def _note_untraced(cause: str) -> None:
    """Leave the note for `spanledger run` to print. This process's own output may be what a tool hands to a model."""
    note = sys.executable + " runs untraced and with no budget: " + cause + "."
    _append("_SPANLEDGER_NOTICES", note, max_bytes=1 << 20)


def _append(variable: str, line: str, max_bytes: int) -> None:
    """Add a line to the run's file that `variable` names. The file is gone if this process has outlived the command."""
    try:
        descriptor = os.open(os.environ[variable], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "ab", buffering=0) as file:
            if file.tell() < max_bytes:
                file.write(line.encode("utf-8", "replace") + b"\n")
    except (KeyError, OSError):
        pass
