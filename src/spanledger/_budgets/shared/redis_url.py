"""Parses the URL of a Redis, of several nodes of a cluster, or of Sentinels. It needs no Redis library."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

_SCHEME = re.compile(r"(?P<plain>rediss?)(?P<sentinel>\+sentinel)?")
_AFTER_SCHEME = re.compile(r"(?P<login>[^/?]*@)?(?P<addresses>[^/?]+)(?P<path>[^?]*)\??(?P<query>.*)")
_SERVER_PATH = re.compile(r"/?[0-9]*/?")
_SENTINEL_PATH = re.compile(r"/(?P<service>[^/]+)(?P<database>/[0-9]*)?/?")
_SENTINEL_PORT = 26379


class RedisUrl(NamedTuple):
    """The parts of a store's URL, from which the URLs of single servers are made."""

    seeds: tuple[str, ...]  # the URLs of the servers that it names
    service: str | None  # the primary's name, if those servers are Sentinels
    template: str  # the URL of a server that has the data, with `{}` for its address

    @classmethod
    def parse(cls, url: str) -> "RedisUrl":
        """Return the parts of a URL, or raise `ValueError`. That error may quote a password, so do not show it."""
        scheme, _, rest = url.partition("://")
        _, _, after_question_mark = rest.partition("?")
        if "#" in rest or "@" in after_question_mark:
            raise ValueError("cut by a password that is not percent-encoded")
        if scheme == "unix" and urlsplit(url).path:
            return cls(seeds=(url,), service=None, template="")

        scheme_match = _SCHEME.fullmatch(scheme)
        rest_match = _AFTER_SCHEME.fullmatch(rest)
        if not (scheme_match and rest_match):
            raise ValueError("no Redis URL")
        login, address_list, path, query = rest_match.groups("")
        addresses = [address.strip() for address in address_list.split(",")]

        # redis-py would take a path that is no number for database 0, and a missing host for this machine.
        path_pattern = _SENTINEL_PATH if scheme_match["sentinel"] else _SERVER_PATH
        path_match = path_pattern.fullmatch(path)
        if not (path_match and all(_is_address(address) for address in addresses)):
            raise ValueError("no host, or a wrong path")

        if not scheme_match["sentinel"]:
            template = f"{scheme}://{login}{{}}{path}?{query}"
            seeds = tuple(_fill_in(template, address) for address in addresses)
            return cls(seeds=seeds, service=None, template=template)

        plain_scheme = scheme_match["plain"]
        database = path_match["database"] or ""
        sentinel_query, primary_query = _split_query(query)
        sentinel_template = f"{plain_scheme}://{{}}?{sentinel_query}"
        return cls(
            seeds=tuple(_fill_in(sentinel_template, _with_sentinel_port(address)) for address in addresses),
            service=unquote(path_match["service"]),
            template=f"{plain_scheme}://{login}{{}}{database}?{primary_query}",
        )

    def of_server(self, host: str, port: int) -> str:
        """Return the URL of the server at this address, with the store's login, database and options."""
        if ":" in host:  # It is an IPv6 address.
            host = f"[{host}]"
        return _fill_in(self.template, f"{host}:{port}")


def _is_address(address: str) -> bool:
    """Return whether an address has a host, and a port other than 0 if it has one."""
    parts = urlsplit(f"//{address}")
    return bool(parts.hostname) and parts.port != 0


def _with_sentinel_port(address: str) -> str:
    if urlsplit(f"//{address}").port:
        return address
    return f"{address}:{_SENTINEL_PORT}"


def _split_query(query: str) -> tuple[str, str]:
    """Return the query for the Sentinels and the query for the primary. Only the first has the Sentinels' login."""
    options = dict(parse_qsl(query))
    sentinel_login = {}
    for name in ("username", "password"):
        if f"sentinel_{name}" in options:
            sentinel_login[name] = options.pop(f"sentinel_{name}")
    return urlencode(options | sentinel_login, quote_via=quote), urlencode(options, quote_via=quote)


def _fill_in(template: str, address: str) -> str:
    """Return a template with an address in place of its `{}`. A password may hold braces too, and is left alone."""
    if "@{}" in template:
        return template.replace("@{}", f"@{address}", 1)
    before, _, after = template.partition("{}")
    return f"{before}{address}{after}"
