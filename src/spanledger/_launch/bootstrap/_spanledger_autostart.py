"""Starts tracing when a process first needs it, so that a Python child which uses no model loads next to nothing.

A process needs tracing just before it imports one of `PACKAGES`, loads the module of an agent that the settings name,
or does something after which tracing could no longer start completely:

- It imports Starlette, and the settings may have a `[web]` table. A request gets its keys before any handler runs.
- It starts a thread whose jobs we could not follow later. `_spanledger_threads.py` judges that.
- It forks after it has started any thread.
- It gives up root, after which it may no longer read the settings or open the trace file.
- It starts what may be a Python, with an environment that lacks our variables. `_spanledger_popen.py` judges that.
- It sends what may be a model call through one of `HTTP_MODULES`. `_spanledger_http.py` watches those.
- It connects to what may be a model host through one of `SOCKET_MODULES`. `_spanledger_sockets.py` watches those.

Any thread may be the one that starts tracing. `_spanledger_start_lock.py` has the others wait for it.

Every Python that the app starts runs this file, so it imports little and uses only what old releases understand.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import sys
import threading
from importlib.machinery import PathFinder, SourceFileLoader

TYPE_CHECKING = False  # Importing `typing` would cost as much as all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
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
_QUEUE_MODULES = ("queue", "asyncio.queues")
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_FUNCTIONS_THAT_GIVE_UP_ROOT = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_RUN_VARIABLE = "_SPANLEDGER_RUN"
_MAX_NOTICES_BYTES = 1 << 20

_loaded_alone: "dict[tuple[str, ...], Any]" = {}  # the modules that `_load_alone` has loaded, by path


def install() -> None:
    """Start tracing now if the process has imported one of `PACKAGES` already, and otherwise when it first needs to."""
    if "spanledger" not in sys.modules and _ask_other_finders("spanledger", None) is None:
        _note_untraced("spanledger is not installed there")
        return

    _mark_started()
    _keep_simulated_signals_from_our_handler()

    autostart = _Autostart()
    if autostart.modules.isdisjoint(sys.modules) and not _settings().script_may_have_an_agent():
        autostart.wait()
    else:
        autostart.start()


class _Autostart:
    """An import hook that starts tracing once, with the settings and the `sys.path` that the process began with."""

    def __init__(self) -> None:
        self.modules = PACKAGES.union(_settings().modules_of_agents())  # Importing one of these starts tracing.
        self._initial_settings = _settings().read()
        if _settings().may_have_web_table(self._initial_settings):
            self.modules |= {"starlette"}
        self._initial_path = sys.path[:]

        self._start_lock = _thread.allocate_lock()
        self._starter: int | None = None  # the id of the thread that has begun to start tracing
        self._has_started = False
        self._has_threads = False

        # These modules are watched from their import on, each by a function that takes its name and the module.
        self._watchers: dict[str, Callable[[str, Any], None]] = {
            "subprocess": self._watch_popen,
            **dict.fromkeys(HTTP_MODULES, lambda name, module: self._requests().watch(name, module)),
            **dict.fromkeys(SOCKET_MODULES, lambda name, module: self._connections().watch(name, module)),
        }
        self._finding: set[str] = set()  # Another hook may ask every finder in its turn, and so ask this one again.
        self._run_import_hooks: Callable[[str, Any], None] | None = None
        self._exit_handler: Callable[[], None] | None = None
        self._request_watch: Any = None
        self._connection_watch: Any = None
        atexit.register(self._at_exit)  # It is registered this early so that it runs after all of the app's handlers.

    @property
    def _is_waiting(self) -> bool:
        """Whether tracing has yet to start, and this thread has no part in starting it."""
        if self._has_started:
            return False
        if self._has_threads:
            return self._starter != _thread.get_ident()
        return self._starter is None  # Any other thread is ours.

    def wait(self) -> None:
        """Hook each of the events before which tracing has to start."""
        # `warnings` passes over frames with such a file name, so a package's warning still points at the app's import.
        exec_module = _StartingLoader.exec_module
        exec_module.__code__ = exec_module.__code__.replace(co_filename="<spanledger, as importlib._bootstrap>")
        sys.meta_path.insert(0, self)

        self._start_before_method(threading.Thread, "start", self._thread_needs_tracing)
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            self._start_before_functions_of_os(_FUNCTIONS_THAT_GIVE_UP_ROOT)
        self._watch_loaded(list(self._watchers))

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        """Give a watched module our loader. That does the work, because Python holds its global import lock here.

        The thread that is starting tracing also gets its modules from the `sys.path` that the process began with.
        """
        if self._has_started or name in self._finding:
            return None

        if not self._is_waiting:
            is_watched = self._has_threads and name in self._watchers  # Another thread may use the module at once.
            top_level_path = self._initial_path
        elif self.starts_tracing(name) or name in self._watchers:
            is_watched = True
            top_level_path = None
        else:
            return None

        try:
            self._finding.add(name)
            spec = _ask_other_finders(name, path, top_level_path)
        finally:
            self._finding.discard(name)

        if spec is not None and is_watched:
            spec.loader = _StartingLoader(spec.loader, name, self)  # type: ignore[assignment]
        return spec

    def start(self) -> None:
        """Start tracing, or wait for the thread that does. If it fails, the process runs on untraced."""
        if not self._is_waiting:
            return

        if not self._start_lock.acquire(blocking=False):
            if not _start_lock().wait_for(self._start_lock):
                _note_untraced("one of its threads gave up waiting for tracing to start")
                self._has_started = True
            return

        try:
            if not self._has_started:
                self._starter = _thread.get_ident()
                self._start_with_initial_settings()
        finally:
            self._has_started = True
            self._start_lock.release()

    def starts_tracing(self, name: str) -> bool:
        """Return whether a module is one of `modules`, or is in a top-level package that is."""
        return name in self.modules or name.partition(".")[0] in self.modules

    def imported(self, name: str, module: "Any") -> None:
        """Patch a module that our loader has just loaded. It was found before tracing had an import hook of its own."""
        if name in self._watchers and not self._has_started:
            self._watch(name, module)
        if self._run_import_hooks is not None:
            self._run_import_hooks(name, module)

    def _start_with_initial_settings(self) -> None:
        settings = _settings()
        apps_settings = settings.read()
        replaced = settings.differences(apps_settings, self._initial_settings)
        try:
            settings.put_in_place(self._initial_settings, replaced)
            if self._has_threads:
                self._start_among_threads()
            else:
                self._start_alone()
        except Exception as error:
            _note_untraced(repr(error))
        finally:
            changed = settings.differences(apps_settings, settings.read())
            if self._has_threads:  # Any other change may be the app's own.
                changed = [name for name in changed if name in replaced or name.startswith("_")]
            settings.put_in_place(apps_settings, changed)

    def _start_alone(self) -> None:
        if self._request_watch is not None:
            self._request_watch.remove()
        self._patch(_load_spanledger())

    def _start_among_threads(self) -> None:
        """Start tracing while other threads run. The watch on requests holds them up until the patches are in place."""
        locking = _start_lock()
        try:
            with locking.holding_up_imports(self.starts_tracing, self.start), locking.lending_import_locks():
                start = _load_spanledger()
                locking.wait_for_other_imports()
                self._patch(start)
        finally:
            if self._request_watch is not None:
                self._request_watch.remove()

    def _patch(self, start: "Callable[[], Callable[[], None] | None]") -> None:
        from spanledger._patching.imports import run_hooks

        self._run_import_hooks = run_hooks
        if self._connection_watch is not None:
            self._connection_watch.remove()
        self._exit_handler = start()
        if self._connection_watch is not None:
            self._connection_watch.hand_over()

    def _at_exit(self) -> None:
        if self._exit_handler is not None:
            self._exit_handler()

    def _watch_loaded(self, names: "Iterable[str]") -> None:
        for name in names:
            if name in sys.modules:
                self._watch(name, sys.modules[name])

    def _watch(self, name: str, module: "Any") -> None:
        try:
            self._watchers[name](name, module)
        except Exception as error:
            _note_untraced(repr(error))

    def _watch_popen(self, name: str, subprocess: "Any") -> None:
        def needs_tracing(popen: object, args: "Any", kwargs: "Any") -> bool:
            if self._starter is not None:  # The child would miss what another thread is setting up.
                return True
            return bool(_load_alone("_spanledger_popen.py").may_need_our_variables(args, kwargs))

        self._start_before_method(subprocess.Popen, "__init__", needs_tracing)

    def _thread_needs_tracing(self, thread: threading.Thread, args: "Any", kwargs: "Any") -> bool:
        """Return whether tracing has to start before this thread does. If not, get ready to start it at any time."""
        threads = _load_alone("_spanledger_threads.py")
        if threads.is_a_feeder(thread):
            return False
        if threads.may_take_unseen_jobs(thread) or not _start_lock().IS_SUPPORTED:
            return True
        if self._has_threads:
            return False

        if _settings().read() != self._initial_settings:  # The thread would see us swap them.
            return True
        if _RUN_VARIABLE in self._initial_settings:
            if threads.is_a_worker_process():  # Its handler needs a watch that only the main thread can set up.
                return True
            _load_alone(os.pardir, os.pardir, "_process", "hidden_sigterm.py").install()

        self._has_threads = True
        # A child would lose a signal to that handler, or could be forked while another thread is starting tracing.
        self._start_before_functions_of_os(("fork", "forkpty"))
        for name in _QUEUE_MODULES:
            self._watchers[name] = lambda name, module: threads.watch_queue(name, module, _new_wrapper)
        self._watch_loaded(_QUEUE_MODULES)
        return False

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

    def _start_before_method(self, owner: type, name: str, is_needed: "Callable[[Any, Any, Any], bool]") -> None:
        """Have tracing start before a method is called, if `is_needed` says so for the instance and the arguments."""
        from functools import wraps  # `threading` has loaded this module already, except on the newest Pythons.

        original = getattr(owner, name)

        def should_start(instance: object, args: "Any", kwargs: "Any") -> bool:
            try:
                return self._is_waiting and is_needed(instance, args, kwargs)
            except Exception:  # Starting is always safe.
                return True

        @wraps(original)
        def start_first(instance: object, *args: "Any", **kwargs: "Any") -> "Any":
            method_before = vars(owner)[name]
            if should_start(instance, args, kwargs):
                self.start()
                wrapper = _new_wrapper(owner, name, method_before)
                if wrapper is not None:
                    return wrapper(original.__get__(instance, type(instance)), instance, args, kwargs)
            return original(instance, *args, **kwargs)

        setattr(owner, name, start_first)

    def _start_before_functions_of_os(self, names: "Iterable[str]") -> None:
        from functools import wraps

        def starting_first(original: "Any") -> "Any":
            @wraps(original)
            def start_first(*args: "Any", **kwargs: "Any") -> "Any":
                self.start()
                return original(*args, **kwargs)

            start_first.__module__ = "os"  # This lets it be pickled by its name.
            return start_first

        for name in names:
            if hasattr(os, name):
                setattr(os, name, starting_first(getattr(os, name)))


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
        if self._autostart.starts_tracing(self._name):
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


def _load_spanledger() -> "Callable[[], Callable[[], None] | None]":
    """Import all that tracing needs, and return the function that starts it."""
    from spanledger._launch.start import start

    return start


def _new_wrapper(owner: type, name: str, method_before: object) -> "Any":
    """Return the wrapper that tracing has put on a method since that was `method_before`, or None.

    A caller that is in the method already calls only this wrapper, as any wrapper of the app's below it has run.
    """
    method = vars(owner)[name]
    if method is method_before:
        return None
    return getattr(method, "_self_wrapper", None)


def _ask_other_finders(name: str, path: "Any", top_level_path: "list[str] | None" = None) -> "ModuleSpec | None":
    """Return a module's spec from the finders that come after ours, or from all if ours is not installed.

    `top_level_path` takes the place of `sys.path`.
    """
    finders: list[Any] = []
    for finder in sys.meta_path:
        if isinstance(finder, _Autostart):
            finders.clear()
        elif hasattr(finder, "find_spec"):
            finders.append(finder)

    for finder in finders:
        searched = top_level_path if finder is PathFinder and path is None else path
        spec: ModuleSpec | None = finder.find_spec(name, searched)
        if spec is not None:
            return spec
    return None


def _load_alone(*path: str) -> "Any":
    """Return the module in a file of ours, by its path from this folder, without importing the packages above it."""
    if path in _loaded_alone:
        return _loaded_alone[path]

    module = type(sys)("_spanledger_alone")
    file = os.path.normpath(os.path.join(_FOLDER, *path))
    SourceFileLoader(module.__name__, file).exec_module(module)
    _loaded_alone[path] = module
    return module


def _settings() -> "Any":
    """Return the module that reads the settings in the environment."""
    return _load_alone("_spanledger_settings.py")


def _start_lock() -> "Any":
    """Return the module by which threads wait for tracing to start."""
    return _load_alone("_spanledger_start_lock.py")


def _providers() -> "Any":
    """Return the module that knows the providers' hosts."""
    return _load_alone(os.pardir, os.pardir, "_core", "providers.py")


def _is_model_host(host: str) -> bool:
    """Return whether a host may bill for models. If that cannot be found out, it may."""
    try:
        return bool(_providers().is_model_host(host))
    except Exception:
        return True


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


_settings()  # The app's own `sitecustomize` runs before `install`, and may give up the right to read our files.
