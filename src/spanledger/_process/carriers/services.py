"""Carries a turn to the app's own HTTP services."""

from ..._config.settings import Settings


def apply(settings: Settings) -> None:
    """Patch the servers, and the clients too if the settings list any service."""


def remove() -> None:
    """Undo `apply`."""
