"""A request that can be billed, and whose usage we cannot read."""

from ..._core.facts import OTHER, Endpoint, Prompt, Request
from .base import WireFormat
from .json_values import Json, text


class Unmetered(WireFormat):
    """Only the model that it names is known of it. Its response is left alone."""

    operation = OTHER

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        return Request(OTHER, endpoint, text(body.get("model")), Prompt())
