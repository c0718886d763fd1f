"""Reads the URL of a Redis, of several nodes of a cluster, or of Sentinels. It needs no Redis library."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

_SCHEME = re.compile(r"(rediss?)(\+sentinel)?")
_SENTINEL_PORT = 26379


class RedisUrl(NamedTuple):
    """The parts of a store's URL, from which those of single servers are made."""

    seeds: tuple[str, ...]  # the URLs of the servers that it names
    service: str | None  # the primary's name, if those are Sentinels
    template: str  # the URL of a server that has the data, with `{}` for its address

    @classmethod
    def parse(cls, url: str) -> "RedisUrl":
        """Its `ValueError` may quote a password."""
        scheme, _, rest = url.partition("://")
        if "#" in rest or "@" in rest.partition("?")[2]:
            raise ValueError("cut by a password that is not percent-encoded")
        if scheme == "unix" and urlsplit(url).path:
            return cls((url,), None, "")
        parts = re.fullmatch(r"([^/?]*@)?([^/?]+)([^?]*)\??(.*)", rest)
        if not (parts and (kind := _SCHEME.fullmatch(scheme))):
            raise ValueError("no Redis URL")
        login, addresses, path, query = parts.groups("")
        hosts = [host.strip() for host in addresses.split(",")]
        # redis-py would take a path that is no number for database 0, and a missing host for this machine.
        place = re.fullmatch(r"/([^/]+)(/[0-9]*)?/?" if kind[2] else r"()(/?[0-9]*)/?", path)
        if not (place and all((found := urlsplit(f"//{host}")).hostname and found.port != 0 for host in hosts)):
            raise ValueError("no host, or a wrong path")
        if not kind[2]:
            template = f"{scheme}://{login}{{}}{path}?{query}"
            return cls(tuple(_at(template, host) for host in hosts), None, template)
        options = dict(parse_qsl(query))
        own = {
            name: options.pop(f"sentinel_{name}") for name in ("username", "password") if f"sentinel_{name}" in options
        }
        of_sentinel = f"{kind[1]}://{{}}?{urlencode(options | own, quote_via=quote)}"
        hosts = [host if urlsplit(f"//{host}").port else f"{host}:{_SENTINEL_PORT}" for host in hosts]
        template = f"{kind[1]}://{login}{{}}{place[2] or ''}?{urlencode(options, quote_via=quote)}"
        return cls(tuple(_at(of_sentinel, host) for host in hosts), unquote(place[1]), template)

    def of_server(self, host: str, port: int) -> str:
        return _at(self.template, f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def _at(template: str, address: str) -> str:
    before, _, after = template.partition("@{}" if "@{}" in template else "{}")
    return f"{before}{'@' * ('@{}' in template)}{address}{after}"
