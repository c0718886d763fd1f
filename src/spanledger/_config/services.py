"""Checks the setting `services`, and matches it against the hosts to which requests go.

A checked pattern is `host` or `host:port`, in lower case. Its host is a name, an IP address, or `*.` and a domain. An
IPv6 address stands in brackets.
"""

import ipaddress
import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from .._core.providers import is_model_host
from .._support import parsing
from . import values

DEFAULT_PORTS = {"http": 80, "https": 443}

_EXAMPLE = '"search.internal", "127.0.0.1:8001" or "*.svc.cluster.local"'
_WILDCARD = "*."
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_ADDRESS_RANGE = re.compile(r"[0-9a-f.:]*[.:][0-9a-f]*/\d+")


def patterns(value: object) -> tuple[str, ...]:
    """Return the patterns in the setting, or raise a `ValueError` that says what is wrong with one."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected a list of hosts such as {_EXAMPLE}")

    words = values.word_list(" ".join(items))
    return tuple(dict.fromkeys(_pattern(word) for word in words))


@lru_cache(maxsize=1024)
def is_listed(services: tuple[str, ...], host: str, port: int | None) -> bool:
    """Return whether one of the checked patterns names this address. None ever names a model provider's host."""
    host = _plain_spelling(host)
    if is_model_host(host):
        return False

    for pattern in services:
        listed = urlsplit(f"//{pattern}")
        listed_host = listed.hostname or ""
        is_in_domain = listed_host.startswith(_WILDCARD) and host.endswith(listed_host.removeprefix("*"))
        if (host == listed_host or is_in_domain) and listed.port in (None, port):
            return True
    return False


def _pattern(word: str) -> str:
    """Return the checked pattern for a host or a URL. Only the host and the port of a URL count."""
    if _ADDRESS_RANGE.fullmatch(word):
        raise ValueError(f"{parsing.quote(word)} is a range of addresses. Name each host, or a domain as in *.internal")
    host, port = _address_in(word)

    name = host.removeprefix(_WILDCARD)
    if name == "*":
        raise ValueError(f"'*' would include model providers. Name your own hosts, such as {_EXAMPLE}")
    if "*" in name:
        raise ValueError(f"{parsing.quote(host)}: a wildcard can only begin a name, as in *.svc.cluster.local")
    if is_model_host(host):
        raise ValueError(f"{parsing.quote(host)} is a model provider's. List only your own services and gateways")

    if _is_ipv6(host):
        host = f"[{host}]"
    elif not _HOST_NAME.fullmatch(name):
        raise ValueError(f"{parsing.quote(host)} is not a host. Expected one such as {_EXAMPLE}")
    return host if port is None else f"{host}:{port}"


def _address_in(word: str) -> tuple[str, int | None]:
    """Return the host and the port in a word. A URL with no port has that of its scheme, and a bare host has none."""
    scheme, is_url, rest = word.partition("://")
    if not is_url:
        scheme = ""
        rest = word
    address = re.split(r"[/?#]", rest)[0].rpartition("@")[2]
    if scheme and scheme not in DEFAULT_PORTS:
        raise ValueError("a service's URL must begin with http:// or https://")

    # A list that is given as text has lost the brackets at the ends of each word.
    host, has_bracket, after = address.removeprefix("[").partition("]")
    if has_bracket:
        port = after.removeprefix(":")
    elif _is_ipv6(host):
        port = ""
    else:
        host, _, port = address.partition(":")

    if not port:
        return _plain_spelling(host), DEFAULT_PORTS.get(scheme)
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 1 << 16:
        # The rest of the word is left out of the message, as a URL may hold a password.
        raise ValueError(f"the port of {parsing.quote(host)} must be a number from 1 to 65535. Leave it out for any")
    return _plain_spelling(host), int(port)


def _plain_spelling(host: str) -> str:
    """Return the one spelling of a host under which it is compared."""
    host = host.lower().strip("[]").rstrip(".")
    if _is_ipv6(host):
        return ipaddress.IPv6Address(host).compressed
    with suppress(UnicodeError):
        return host.encode("idna").decode()
    return host


def _is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True
