"""Notices when pycurl or curl_cffi is given the URL of a model, or sends to one again.

Setting the URL is the one step that blocking, streamed and async transfers share.
"""

import sys
from typing import Any
from urllib.parse import urlsplit

from ..._patching import Arguments, Keywords, Table, argument
from ..._patching.imports import when_imported
from ..._recorder.unseen import is_watching, report_unseen
from ..._support import Target, contained
from . import hosts
from .internals import LOST

# These numbers are part of libcurl's binary interface.
_CURLOPT_URL = 10002
_CURLINFO_EFFECTIVE_URL = 0x100001
_WATCHING = contained("watch a connection")


class _StandIn(type):
    """The metaclass of a subclass that takes the place of its base, whose instances then count as its own."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(instance.__class__, cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if any(type(base) is _StandIn for base in cls.__bases__):  # The class is the app's own subclass of ours.
            return super().__subclasscheck__(subclass)
        return issubclass(subclass, cls.__bases__[0])


def make_patchable() -> None:
    """Replace pycurl's `Curl`, whose methods cannot be replaced, with a subclass once the app imports it."""
    when_imported("pycurl", _replace_class)


def restore() -> None:
    """Undo `make_patchable`."""
    pycurl: Any = sys.modules.get("pycurl")
    if type(getattr(pycurl, "Curl", None)) is _StandIn:
        pycurl.Curl = pycurl.Curl.__bases__[0]


def _replace_class(pycurl: Any) -> None:
    with _WATCHING:
        original = getattr(pycurl, "Curl", None)
        if is_watching() and type(original) is type:
            namespace = {name: getattr(original, name) for name in ("__module__", "__doc__", "setopt", "perform")}
            pycurl.Curl = _StandIn("Curl", (original,), {**namespace, "__slots__": ()})


def _setopt(wrapped: Any, handle: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    if argument(args, kwargs, 0, "option") == _CURLOPT_URL:
        with _WATCHING:
            _examine(argument(args, kwargs, 1, "value"))
    return result


def _perform(wrapped: Any, handle: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    with _WATCHING:
        _examine(handle.getinfo(_CURLINFO_EFFECTIVE_URL))
    return result


def _examine(url: object) -> None:
    if isinstance(url, bytes):
        url = url.decode(errors="replace")
    if not isinstance(url, str):
        return

    address = hosts.address_in(url)
    if address is None or not hosts.serves_models(*address):
        return

    host = address[0]
    path = urlsplit(url if "://" in url else f"//{url}").path
    if hosts.may_be_billed(host, "POST", path):  # The app may set the method after the URL.
        report_unseen(host)


PATCHES: Table = {
    Target("pycurl", "Curl.setopt", LOST): _setopt,
    Target("pycurl", "Curl.perform", LOST): _perform,
    Target("curl_cffi.curl", "Curl.setopt", LOST): _setopt,
    Target("curl_cffi.curl", "Curl.perform", LOST): _perform,
}
