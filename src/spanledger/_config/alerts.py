"""Checks the settings that say where alerts go. No message quotes a value, because the webhook's URL is a secret."""

import inspect
from collections.abc import Callable
from urllib.parse import urlsplit

from .._budgets.shared import WITHHELD
from .._core.alert import BudgetAlert


def webhook_url(value: object) -> str | None:
    """Parse the webhook's URL. Empty text sets no webhook."""
    url = str(value).strip()
    if not url:
        return None
    if url != WITHHELD and not _is_http_url(url):
        raise ValueError(
            "not an HTTP or HTTPS URL. Write it like https://hooks.example.com/PATH, with no spaces. "
            "The value is not shown, as it may be a secret"
        )
    return url


def function(value: object) -> Callable[[BudgetAlert], object] | str:
    """Check that a value is a function which can be called with an alert, and return it."""
    if value == WITHHELD:
        return WITHHELD
    if not callable(value):
        raise ValueError(f"expected a function, not {type(value).__name__}. For a URL, use alert_webhook")

    try:
        inspect.signature(value).bind("alert")
    except TypeError:
        raise ValueError("the function must take one argument, the alert") from None
    except ValueError:  # A built-in function may have no signature.
        pass
    return value


def _is_http_url(url: str) -> bool:
    if " " in url or not url.isprintable():
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
