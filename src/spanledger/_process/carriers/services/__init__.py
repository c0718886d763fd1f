"""Carries a turn to the app's own HTTP services and gateways.

| Module | Job |
|---|---|
| `outgoing` | Decides which of our headers a request leaves with |
| `clients` | Hooks the HTTP libraries, at the step that sends one request to one host |
| `incoming` | Finds whose work a request is, and keeps that in the context |
| `asgi`, `wsgi`, `other_servers` | Hook the servers and frameworks, and finish each request before its reply ends |
"""

from ...._config.settings import Settings
from ...._patching import Patches
from . import asgi, clients, incoming, other_servers, wsgi

_SERVER_PATCHES = Patches({**asgi.TABLE, **wsgi.TABLE, **other_servers.TABLE})


def apply(settings: Settings) -> None:
    """Patch the servers, and the clients too if the settings list any service."""
    _SERVER_PATCHES.apply()
    if settings.services:
        clients.PATCHES.apply()
    if settings.web is not None:  # Our middleware then stands outside a server's instrumentation.
        incoming.patch_propagators()


def remove() -> None:
    """Undo `apply`, and remove the patches that a request has brought in since."""
    _SERVER_PATCHES.remove()
    clients.PATCHES.remove()
    incoming.PROPAGATOR_PATCHES.remove()
