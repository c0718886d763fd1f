"""Notices the calls that a gRPC client makes to a model service. The app's other methods get no wrapper."""

import re
from typing import Any
from weakref import WeakKeyDictionary

import wrapt

from ..._core.providers import is_model_host
from ..._patching import Arguments, Keywords, Table, argument
from ..._recorder.unseen import report_unseen
from ..._support import contained
from . import hosts, internals

# A method of these services is known wherever its channel leads, such as to a gateway or a private endpoint.
_MODEL_SERVICE = re.compile(
    r"/(google\.ai\.generativelanguage\.|google\.cloud\.aiplatform\.\w+\.PredictionService/|xai_api\.)"
)
_FREE_METHOD = re.compile(r"/(List|Count|Compute|Tokenize|Delete|Cancel|Get\w*(Model|Operation|File)$|get_api_key)\w*$")
_RESOLVER_PREFIX = re.compile(r"^(dns:(//[^/]*/)?|ipv[46]:|[\w-]+:///)")
_WATCHING = contained("watch a connection")

_host_by_channel: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class _ModelMethod(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for the object with which a stub calls one method of a model service."""

    def __init__(self, method: Any, host: str) -> None:
        super().__init__(method)
        self._self_host = host

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _WATCHING:
            report_unseen(self._self_host)
        return self.__wrapped__(*args, **kwargs)

    @property
    def with_call(self) -> "_ModelMethod":
        return _ModelMethod(self.__wrapped__.with_call, self._self_host)

    @property
    def future(self) -> "_ModelMethod":
        return _ModelMethod(self.__wrapped__.future, self._self_host)


def _new_channel(wrapped: Any, channel: Any, args: Arguments, kwargs: Keywords) -> Any:
    result = wrapped(*args, **kwargs)
    with _WATCHING:
        _host_by_channel[channel] = _host_in(str(argument(args, kwargs, 0, "target")))
    return result


def _host_in(target: str) -> str:
    """Return the host in a target such as `dns:///api.x.ai:443`. A Unix socket is on `localhost`."""
    first_address = _RESOLVER_PREFIX.sub("", target).partition(",")[0]
    address = hosts.address_in(first_address)
    if address is None or target.startswith("unix"):
        return "localhost"
    return address[0]


def _new_method(wrapped: Any, channel: Any, args: Arguments, kwargs: Keywords) -> Any:
    method = wrapped(*args, **kwargs)
    with _WATCHING:
        host = _host_by_channel.get(channel)
        name = str(argument(args, kwargs, 0, "method"))
        if host and (_MODEL_SERVICE.match(name) or is_model_host(host)) and not _FREE_METHOD.search(name):
            return _ModelMethod(method, host)
    return method


PATCHES: Table = {
    **dict.fromkeys(internals.GRPC_NEW_CHANNEL, _new_channel),
    **dict.fromkeys(internals.GRPC_NEW_METHOD, _new_method),
}
