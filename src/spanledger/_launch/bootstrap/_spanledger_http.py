"""Starts tracing before a request of `http.client`, urllib or urllib3 that may be a model call.

Most processes that import those modules never call a model, so importing them does not start tracing. Each request's
address is looked at instead. The look is rough: it may start tracing for nothing, but must never miss a model call.
`_adapters/http/routes.py` decides afterwards, and a test holds the patterns here against its rules.

`_spanledger_autostart.py` loads this file, which can import nothing of spanledger's without starting it.
"""

import re
from functools import wraps
from urllib.parse import urlsplit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# These are text, so that a process compiles only those that its requests need.
_BILLABLE_PATH = (
    r"(/(completions|responses|compact|embed|embeddings|generations|edits|variations|transcriptions|translations"
    r"|speech|v1/messages|batches|interactions|converse(-stream)?|invoke(-with-response-stream)?|api/chat|api/generate"
    r"|ocr|vector_stores/.+/search|fine_tuning/jobs|videos|rerank|v1/systemone)"
    r"|/(models|tunedModels|endpoints)/.+:\w+)/?$"
)
_POLLED_PATH = r"/(batches|responses|interactions)/"


class RequestWatch:
    """Wraps the functions that send requests, until `remove` is called."""

    def __init__(
        self, start: "Callable[[], None]", is_model_host: "Callable[[str], bool]", settings: "dict[str, str]"
    ) -> None:
        self._may_have_routes = may_have_routes(settings)
        self._start = start
        self._is_model_host = is_model_host
        self._wrapped: list[tuple[type, str, Any, Any]] = []  # the class, the name, the original and our wrapper
        self._is_removed = False

    def watch(self, name: str, module: "Any") -> None:
        """Wrap the function through which a module sends its requests."""
        class_name, method_name, read_address = _SENDERS[name]
        owner = getattr(module, class_name, None)
        original = getattr(owner, method_name, None)
        if owner is None or original is None:
            return

        @wraps(original)
        def start_first(sender: "Any", *args: "Any", **kwargs: "Any") -> "Any":
            method_before = vars(owner)[method_name]
            if self._is_removed or not self._may_be_model_call(read_address, sender, args, kwargs):
                return original(sender, *args, **kwargs)

            self._start()
            method = vars(owner)[method_name]

            # Starting has patched the method, unless that is turned off. We call only the patch's wrapper, as any
            # wrapper of the app's below it has run already.
            send = original.__get__(sender, type(sender))
            if method is method_before or method is original:
                return send(*args, **kwargs)
            return method._self_wrapper(send, sender, args, kwargs)

        setattr(owner, method_name, start_first)
        self._wrapped.append((owner, method_name, original, start_first))

    def remove(self) -> None:
        """Put the functions back. A wrapper that someone else has since wrapped stays, and does nothing."""
        self._is_removed = True
        for owner, name, original, wrapper in self._wrapped:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original)

    def _may_be_model_call(self, read_address: "Any", sender: "Any", args: "Any", kwargs: "Any") -> bool:
        try:
            method, host, target = read_address(sender, *args, **kwargs)
            if re.search(_POLLED_PATH, target):
                return True
            if method != "POST":
                return False
            if not target.startswith("/"):
                url = urlsplit(target)
                host = url.hostname or ""
                target = url.path
        except (AttributeError, TypeError, ValueError):  # The library is about to tell the app what is wrong.
            return False

        path = target.partition("?")[0]
        return bool(re.search(_BILLABLE_PATH, path)) or self._may_have_routes or self._is_model_host(host.lower())


def may_have_routes(settings: "dict[str, str]") -> bool:
    """Return whether the settings may include `routes`, which can make a model call of any POST."""
    has_own_routes = settings.get("SPANLEDGER_ROUTES") or settings.get("SPANLEDGER_CONFIG")
    return bool(has_own_routes) or '"routes"' in settings.get("_SPANLEDGER_CALLS", "")


# Each of these takes the arguments of a function that sends, and returns the method, the host and the path or URL.


def _address_of_connection(sender: "Any", method: str, url: str, *args: "Any", **kwargs: "Any") -> "Any":
    host = getattr(sender, "_tunnel_host", None) or getattr(sender, "host", "")
    return method, host, url


def _address_of_opener(sender: "Any", fullurl: "Any", data: "Any" = None, *args: "Any", **kwargs: "Any") -> "Any":
    # Whatever has a body is taken for a POST. If it is a POST without one, the connection sees it next.
    has_body = data is not None or getattr(fullurl, "data", None) is not None
    return "POST" if has_body else "GET", "", getattr(fullurl, "full_url", fullurl)


_SENDERS = {
    "http.client": ("HTTPConnection", "putrequest", _address_of_connection),
    "urllib.request": ("OpenerDirector", "open", _address_of_opener),
    "urllib3.connectionpool": ("HTTPConnectionPool", "urlopen", _address_of_connection),
    "urllib3.poolmanager": ("PoolManager", "urlopen", _address_of_connection),
}
