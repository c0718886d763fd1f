"""Starts tracing when a process first needs it, so that a Python child which uses no model loads next to nothing.

A process needs tracing just before it imports one of `PACKAGES`, loads the module of an agent that the settings name,
or does something after which tracing could no longer start completely:

- It imports Starlette, and the settings may have a `[web]` table. A request gets its keys before any handler runs.
- It starts a thread. Only the main thread can set a SIGTERM handler, and other threads would race with the patching.
- It gives up root, after which it may no longer read the settings or open the trace file.
- It starts a process with an environment that lacks our variables, and we may have to add them.
- It sends what may be a model call through one of `HTTP_MODULES`. `_spanledger_http.py` watches those.
- It connects to what may be a model host through one of `SOCKET_MODULES`. `_spanledger_sockets.py` watches those.

Every Python that the app starts runs this file, so it imports little and uses only what old releases understand.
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
    # We patch these.
    "openai", "anthropic", "groq", "litellm", "langchain", "langchain_classic", "langchain_core", "langgraph",
    "agents", "autogen_agentchat", "autogen_core", "crewai", "google.adk", "llama_index", "pydantic_ai", "smolagents",
    "strands", "workflows", "aiobotocore", "aiohttp", "botocore", "httpx", "httpx2", "requests", "websockets",
    "mcp", "agent_framework", "agent_framework_orchestrations", "agno", "dspy", "lm15", "haystack", "inspect_ai",
    "hermes_cli", "vcr", "celery", "ray", "pyspark",
    # We patch these modules of Hermes too. They are named in full, as many apps have an `agent` of their own.
    "agent.chat_completion_helpers", "agent.context_compressor", "agent.conversation_loop", "agent.turn_finalizer",
    # These serve requests, and a request must be in its caller's turn before its handler imports a client.
    "django.core.handlers", "flask", "uvicorn.lifespan",
    # These connect without Python's sockets.
    "curl_cffi", "grpc", "pycurl", "uvloop",
    # The app makes spans with these. pytest loads spanledger through an import hook that goes ahead of ours.
    "opentelemetry", "spanledger", "_pytest",
    # These replace threads and locks, and we need the real ones.
    "eventlet", "gevent",
    # We import this as we start. It imports OpenTelemetry half-way through its own import, when we could not use it.
    "redis",
])
# fmt: on
HTTP_MODULES = ("http.client", "urllib.request", "urllib3.connectionpool", "urllib3.poolmanager")
SOCKET_MODULES = ("socket", "ssl")
_TRAFFIC_MODULES = HTTP_MODULES + SOCKET_MODULES
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_FUNCTIONS_THAT_GIVE_UP_ROOT = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_FAMILY_VARIABLE = "_SPANLEDGER_FAMILY"
_AGENTS_VARIABLE = "_SPANLEDGER_AGENTS"
# A child that `multiprocessing` starts with one of these commands goes on to load its parent's script.
_LOADERS_OF_A_SCRIPT = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")
_SETTING_PREFIXES = ("SPANLEDGER_", "_SPANLEDGER_", "OTEL_")
# OpenTelemetry reads these variables once, as it loads. If our start is what loads it, it must see the values that the
# app has set by then, and not those that the process began with.
_THE_APPS_SETTINGS = (
    "OTEL_PROPAGATORS",
    "OTEL_PYTHON_CONTEXT",
    "OTEL_PYTHON_METER_PROVIDER",
    "OTEL_PYTHON_TRACER_PROVIDER",
)
_MAX_NOTICES_BYTES = 1 << 20
_MAX_SETTINGS_BYTES = 1 << 22

_loaded_alone: "dict[tuple[str, ...], Any]" = {}  # the modules that `_load_alone` has loaded, by path


def install() -> None:
    """Start tracing now if the process has imported one of `PACKAGES` already, and otherwise when it first needs to."""
    if "spanledger" not in sys.modules and _ask_other_finders("spanledger", None) is None:
        _note_untraced("spanledger is not installed there")
        return

    _mark_started()
    _keep_simulated_signals_from_our_handler()

    autostart = _Autostart()
    if autostart.modules.isdisjoint(sys.modules) and not _script_may_have_an_agent():
        autostart.wait()
    else:
        autostart.start()


class _Autostart:
    """An import hook that starts tracing once, with the settings and the `sys.path` that the process began with."""

    def __init__(self) -> None:
        self.modules = PACKAGES.union(_modules_of_agents())  # Importing one of these starts tracing.
        self._is_waiting = True
        self._initial_settings = _read_settings()
        if _may_have_web_table(self._initial_settings):
            self.modules |= {"starlette"}
        self._initial_path = sys.path[:]
        self._finding: set[str] = set()  # Another hook may ask every finder in its turn, and so ask this one again.
        self._run_import_hooks: Callable[[str, Any], None] | None = None
        self._exit_handler: Callable[[], None] | None = None
        self._request_watch: Any = None
        self._connection_watch: Any = None
        atexit.register(self._at_exit)  # It is registered this early so that it runs after all of the app's handlers.

    def wait(self) -> None:
        """Hook each of the events before which tracing has to start."""
        # `warnings` passes over frames with such a file name, so a package's warning still points at the app's import.
        exec_module = _StartingLoader.exec_module
        exec_module.__code__ = exec_module.__code__.replace(co_filename="<spanledger, as importlib._bootstrap>")
        sys.meta_path.insert(0, self)

        self._start_before(threading.Thread, "start")

        if hasattr(os, "geteuid") and os.geteuid() == 0:
            for name in _FUNCTIONS_THAT_GIVE_UP_ROOT:
                if hasattr(os, name):
                    self._start_before(os, name)

        if "subprocess" in sys.modules:
            self._watch_environments(sys.modules["subprocess"])

        for name in _TRAFFIC_MODULES:
            if name in sys.modules:
                self._watch_traffic(name, sys.modules[name])

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        """Give a watched module our loader. That does the work, because Python holds its global import lock here."""
        is_watched = name in self.modules or name in _TRAFFIC_MODULES or name == "subprocess"
        if not self._is_waiting or not is_watched or name in self._finding:
            return None

        try:
            self._finding.add(name)
            spec = _ask_other_finders(name, path)
        finally:
            self._finding.discard(name)

        if spec is not None:
            spec.loader = _StartingLoader(spec.loader, name, self)  # type: ignore[assignment]
        return spec

    def start(self) -> None:
        """Start tracing, unless that was tried before. If it fails, the process runs on untraced."""
        if not self._is_waiting:
            return
        self._is_waiting = False
        for watch in (self._request_watch, self._connection_watch):
            if watch is not None:
                watch.remove()

        apps_settings = _read_settings()
        apps_path = sys.path[:]
        try:
            _put_in_place(self._initial_settings, self._initial_path)
            from spanledger._launch.start import start
            from spanledger._patching.imports import run_hooks

            self._run_import_hooks = run_hooks
            self._exit_handler = start()
            if self._connection_watch is not None:
                self._connection_watch.hand_over()
        except Exception as error:
            _note_untraced(repr(error))
        finally:
            _put_in_place(apps_settings, apps_path)

    def imported(self, name: str, module: "Any") -> None:
        """Patch a module that our loader has just loaded. It was found before tracing had an import hook of its own."""
        if name == "subprocess":
            self._watch_environments(module)
        elif name in _TRAFFIC_MODULES and self._is_waiting:
            self._watch_traffic(name, module)
        if self._run_import_hooks is not None:
            self._run_import_hooks(name, module)

    def _at_exit(self) -> None:
        if self._exit_handler is not None:
            self._exit_handler()

    def _watch_environments(self, subprocess: "Any") -> None:
        """Have tracing start before `Popen` is called with an environment that lacks our variables."""
        from functools import wraps

        popen_class = subprocess.Popen
        original = popen_class.__init__

        @wraps(original)
        def __init__(*args: "Any", **kwargs: "Any") -> "Any":
            if self._is_waiting and _lacks_our_variables(kwargs.get("env")):
                self.start()
                # Starting has wrapped the method again, and that wrapper adds the variables.
                traced_init = vars(popen_class)["__init__"].__get__(args[0], type(args[0]))
                return traced_init(*args[1:], **kwargs)
            return original(*args, **kwargs)

        popen_class.__init__ = __init__

    def _watch_traffic(self, name: str, module: "Any") -> None:
        """Have tracing start before a module sends what may be a model call, or connects to what may be its host."""
        try:
            watch = self._requests() if name in HTTP_MODULES else self._connections()
            watch.watch(name, module)
        except Exception as error:
            _note_untraced(repr(error))

    def _requests(self) -> "Any":
        """Return the watch on `HTTP_MODULES`, which is loaded when it is first needed."""
        if self._request_watch is None:
            watching = _load_alone("_spanledger_http.py")
            self._request_watch = watching.RequestWatch(self.start, _is_model_host, self._initial_settings)
        return self._request_watch

    def _connections(self) -> "Any":
        """Return the watch on `SOCKET_MODULES`, which is loaded when it is first needed."""
        if self._connection_watch is None:
            watching = _load_alone("_spanledger_sockets.py")
            self._connection_watch = watching.ConnectionWatch(self.start, _providers, self._may_have_routes)
        return self._connection_watch

    def _may_have_routes(self) -> bool:
        """Return whether the settings may include `routes`, which can name any host."""
        return bool(_load_alone("_spanledger_http.py").may_have_routes(self._initial_settings))

    def _start_before(self, owner: object, name: str) -> None:
        """Have tracing start before a function of a class or of `os` is called."""
        from functools import wraps  # `threading` has loaded this module already, except on the newest Pythons.

        original = getattr(owner, name)

        @wraps(original)
        def start_first(*args: "Any", **kwargs: "Any") -> "Any":
            self.start()
            return original(*args, **kwargs)

        start_first.__module__ = getattr(owner, "__module__", "os")  # This lets it be pickled by its name.
        setattr(owner, name, start_first)


class _StartingLoader:
    """A proxy for a package's loader, which starts tracing just before the package is loaded and then steps aside."""

    def __init__(self, loader: "Any", name: str, autostart: _Autostart) -> None:
        self._loader = loader
        self._name = name
        self._autostart = autostart
        self._imported_by_start: Any = None  # The package, if starting tracing has itself imported it.

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        """Return the real loader's class, as some import hooks act only on a `SourceFileLoader`."""
        return self._loader.__class__

    def create_module(self, spec: "Any") -> "Any":
        was_imported_before = self._name in sys.modules
        if self._name in self._autostart.modules:
            self._autostart.start()

        if not was_imported_before and self._name in sys.modules:
            self._imported_by_start = sys.modules[self._name]
            self._loader = self._imported_by_start.__spec__.loader
            return self._imported_by_start

        if self._loader is None:  # A namespace package has no loader, and Python makes one for it.
            spec.loader = None
            return None
        return self._loader.create_module(spec)

    def exec_module(self, module: "Any") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        if module.__spec__ is not None and module.__spec__.loader is self:
            module.__spec__.loader = self._loader

        if self._loader is not None and module is not self._imported_by_start:
            self._loader.exec_module(module)
            self._autostart.imported(self._name, module)


def _ask_other_finders(name: str, path: "Any") -> "ModuleSpec | None":
    """Return a module's spec from the finders that come after ours, or from all if ours is not installed."""
    finders: list[Any] = []
    for finder in sys.meta_path:
        if isinstance(finder, _Autostart):
            finders.clear()
        elif hasattr(finder, "find_spec"):
            finders.append(finder)

    for finder in finders:
        spec: ModuleSpec | None = finder.find_spec(name, path)
        if spec is not None:
            return spec
    return None


def _modules_of_agents() -> "list[str]":
    return [run.partition(":")[0] for run in os.environ.get(_AGENTS_VARIABLE, "").split()]


def _may_have_web_table(settings: "dict[str, str]") -> bool:
    """Return whether the settings may have a `[web]` table. The look is rough, as a TOML parser is slow to load."""
    if '"web"' in settings.get("_SPANLEDGER_CALLS", ""):
        return True

    path = os.path.expanduser(settings.get("SPANLEDGER_CONFIG", "").strip("\"' "))
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            lines = file.read(_MAX_SETTINGS_BYTES).lower().splitlines()
    except OSError:  # Starting will say what is wrong.
        return True

    for line in lines:
        text = line.lstrip(b"\xef\xbb\xbf \t[\"'")  # A file may begin with a byte order mark.
        if text.startswith(b"web") and not text[3:4].isalpha():
            return True
    return False


def _script_may_have_an_agent() -> bool:
    """Return whether this process may run an agent's module as its script, which no import hook would see."""
    command = " ".join(getattr(sys, "orig_argv", ()))
    for module in _modules_of_agents():
        last_part = module.rpartition(".")[2]
        if last_part == "__main__" or any(text in command for text in (last_part, *_LOADERS_OF_A_SCRIPT)):
            return True
    return False


def _load_alone(*path: str) -> "Any":
    """Return the module in a file of ours, by its path from this folder, without importing the packages above it."""
    if path in _loaded_alone:
        return _loaded_alone[path]

    from importlib.machinery import SourceFileLoader

    module = type(sys)("_spanledger_alone")
    file = os.path.normpath(os.path.join(_FOLDER, *path))
    SourceFileLoader(module.__name__, file).exec_module(module)
    _loaded_alone[path] = module
    return module


def _providers() -> "Any":
    """Return the module that knows the providers' hosts."""
    return _load_alone(os.pardir, os.pardir, "_core", "providers.py")


def _is_model_host(host: str) -> bool:
    """Return whether a host may bill for models. If that cannot be found out, it may."""
    try:
        return bool(_providers().is_model_host(host))
    except Exception:
        return True


def _lacks_our_variables(env: "Any") -> bool:
    """Return whether a child that is given this `env` argument would not know that it belongs to a traced process."""
    if hasattr(env, "keys"):
        return _FAMILY_VARIABLE not in map(str, env)
    return _FAMILY_VARIABLE not in os.environ


def _read_settings() -> "dict[str, str]":
    """Return the variables that configure spanledger and OpenTelemetry, except for `_THE_APPS_SETTINGS`."""
    names = [name for name in os.environ if name.startswith(_SETTING_PREFIXES) and name not in _THE_APPS_SETTINGS]
    return {name: os.environ[name] for name in names}


def _put_in_place(settings: "dict[str, str]", path: "list[str]") -> None:
    """Replace the settings in the environment, and `sys.path`."""
    for name in _read_settings():
        del os.environ[name]
    os.environ.update(settings)
    sys.path[:] = path


def _keep_simulated_signals_from_our_handler() -> None:
    """Keep `_thread.interrupt_main` from running our SIGTERM handler, as it does nothing for a signal with no handler.

    It is wrapped this early because the app may import it by name before tracing starts.
    """
    original = _thread.interrupt_main

    def interrupt_main(*signum: "Any") -> None:
        # Once we have a handler, `getsignal` is ours too, and reports the default disposition in its place.
        if not signum or callable(_signal.getsignal(*signum)):
            original(*signum)

    interrupt_main.__module__ = "_thread"  # These two names let it be pickled.
    interrupt_main.__qualname__ = "interrupt_main"
    _thread.interrupt_main = interrupt_main


def _mark_started() -> None:
    """Tell `spanledger run` that a Python has started. The first process to do so writes the file's first line."""
    _append("_SPANLEDGER_MARKERS", "started", max_bytes=1)


def _note_untraced(cause: str) -> None:
    """Leave a notice for `spanledger run` to print. This process's own output may be what a tool hands to a model."""
    notice = sys.executable + " runs untraced and with no budget: " + cause + "."
    _append("_SPANLEDGER_NOTICES", notice, max_bytes=_MAX_NOTICES_BYTES)


def _append(variable: str, line: str, max_bytes: int) -> None:
    """Add a line to the run's file that `variable` names, unless the file has `max_bytes` already."""
    try:
        descriptor = os.open(os.environ[variable], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "ab", buffering=0) as file:
            if file.tell() < max_bytes:
                file.write(line.encode("utf-8", "replace") + b"\n")
    except (KeyError, OSError):  # The variable is not set, or this process has outlived the command and its file.
        pass
