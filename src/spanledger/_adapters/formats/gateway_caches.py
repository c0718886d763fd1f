"""Reads the headers by which a gateway says that it replayed a stored reply.

The body of such a reply still has the usage of the call that was first made.
"""

from . import stated_cost
from .json_values import Json

_STATUS_HEADERS = (
    "cf-aig-cache-status",  # Cloudflare
    "helicone-cache",
    "x-ai-cache-status",  # APISIX
    "x-cache-status",  # Kong, and nginx by custom
    "x-openrouter-cache-status",
    "x-portkey-cache-status",
)
_HIT_STATUSES = ("hit", "semantic hit")
_LITELLM_KEY_HEADER = "x-litellm-cache-key"
HEADERS = (*_STATUS_HEADERS, _LITELLM_KEY_HEADER)


def is_hit(headers: Json) -> bool:
    """Return whether a gateway's cache answered, so that no provider billed the call."""
    if headers.get(_LITELLM_KEY_HEADER) and stated_cost.dollars(headers.get(stated_cost.LITELLM_HEADER)) == 0:
        return True
    return any(str(headers.get(name)).lower() in _HIT_STATUSES for name in _STATUS_HEADERS)
