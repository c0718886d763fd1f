"""Starts tracing before a connection that may go to a model host, so that `_adapters/unseen` can watch it.

The look at each address is rough: it may start tracing for nothing, but must not miss a host that
`_adapters/unseen/hosts.py` knows. `_spanledger_autostart.py` loads this file, which can import nothing of spanledger's
without starting it.
"""

import os
import sys
from functools import wraps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_HTTP_MODULES = ("http.client", "urllib3.connection")  # `_spanledger_http.py` judges their requests.


class ConnectionWatch:
    """Wraps the functions that look up a host or connect to one, until `remove` is called."""

    def __init__(
        self, start: "Callable[[], None]", providers: "Callable[[], Any]", may_have_routes: "Callable[[], bool]"
    ) -> None:
        """`providers` returns `_core/providers.py`. It and `may_have_routes` load files, so they wait for a host."""
        self._start = start
        self._providers = providers
        self._may_have_routes = may_have_routes
        self._wrapped: list[tuple[Any, str, Any, Any]] = []  # the owner, the name, the original and our wrapper
        self._traced: dict[Any, Any] = {}  # the function that tracing has put in the place of each of our wrappers
        self._is_removed = False

    def watch(self, name: str, module: "Any") -> None:
        """Wrap the functions of `socket` or of `ssl`."""
        for class_name, function_name, read_host in _FUNCTIONS[name]:
            owner = getattr(module, class_name, None) if class_name else module
            if hasattr(owner, function_name):
                self._wrap(owner, function_name, read_host)

    def remove(self) -> None:
        """Put the functions back. A wrapper that someone else has since wrapped stays, and does nothing."""
        self._is_removed = True
        for owner, name, original, wrapper in self._wrapped:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)
                self._traced[wrapper] = original

    def hand_over(self) -> None:
        """Lead the wrappers that the app still holds, as after `from socket import ...`, to the traced functions."""
        for owner, name, _, wrapper in self._wrapped:
            if wrapper in self._traced:
                self._traced[wrapper] = getattr(owner, name)

    def _wrap(self, owner: "Any", name: str, read_host: "Any") -> None:
        original = getattr(owner, name)

        @wraps(original)
        def start_first(*args: "Any", **kwargs: "Any") -> "Any":
            if self._is_removed:
                return self._traced.get(start_first, original)(*args, **kwargs)
            if not self._may_serve_models(read_host, args, kwargs) or _is_in_http_module():
                return original(*args, **kwargs)

            self._start()
            traced = getattr(owner, name)  # Starting has wrapped the function again.
            return traced(*args, **kwargs)

        start_first.__module__ = getattr(owner, "__module__", owner.__name__)  # This lets it be pickled by its name.
        setattr(owner, name, start_first)
        self._wrapped.append((owner, name, original, start_first))

    def _may_serve_models(self, read_host: "Any", args: "Any", kwargs: "Any") -> bool:
        try:
            host = os.fsdecode(read_host(*args, **kwargs)).lower().rstrip(".")
        except (LookupError, TypeError):  # There is no host, or the function is about to say what is wrong.
            return False
        if not host:
            return False

        try:
            providers = self._providers()
            if providers.is_model_host(host) or self._may_have_routes():
                return True
        except Exception:  # The process may have lost the right to read our files.
            return True

        base_urls = " ".join(os.environ.get(name, "") for name in providers.BASE_URL_VARIABLES).lower()
        names = providers.LOOPBACK_NAMES if host in providers.LOOPBACK_NAMES else (host,)
        return any(name in base_urls for name in names)


def _is_in_http_module() -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _HTTP_MODULES:
            return True
        frame = frame.f_back
    return False


# Each of these takes the arguments of a function, and returns the host that they name.


def _host_of_lookup(host: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    return host


def _host_of_address(address: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    return address[0] if isinstance(address, tuple) else None


def _host_of_connect(sock: "Any", address: "Any") -> "Any":
    return _host_of_address(address)


def _host_of_tls(*args: "Any", **kwargs: "Any") -> "Any":
    return kwargs.get("server_hostname")


_FUNCTIONS = {
    "socket": (
        (None, "getaddrinfo", _host_of_lookup),
        (None, "gethostbyname", _host_of_lookup),
        (None, "create_connection", _host_of_address),
        ("socket", "connect", _host_of_connect),
        ("socket", "connect_ex", _host_of_connect),
    ),
    "ssl": (
        ("SSLContext", "wrap_socket", _host_of_tls),
        ("SSLContext", "wrap_bio", _host_of_tls),
    ),
}
