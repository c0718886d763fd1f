"""What each wire format provides. An instance reads one response."""

from __future__ import annotations

from typing import Any, ClassVar

from ..._core.facts import Endpoint, Prompt, Reply, Request
from .values import Json, count, number, text


class Role:
    """What an item is to its stream. Not an `Enum`, whose members are slow to look up for every chunk on 3.11."""

    BODY = 0
    FINISH = 1  # the answer is over, but its usage may follow
    TRAILER = 2
    USAGE = 3  # nothing but usage
    LAST = 4


class Api:
    operation: ClassVar[str] = "chat"
    needs_usage_option: ClassVar[bool] = False  # whether a stream reports usage only when asked
    has_background: ClassVar[bool] = False
    markers: ClassVar[tuple[bytes, bytes]] = (b"_tokens", b"tool_call")
    """An event in the middle of a stream that has neither of these holds only text."""

    def __init__(self) -> None:
        self._reply = Reply()

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = Request(cls.operation, endpoint, text(body.get("model")), Prompt(body.get("input")), stream)
        request.temperature, request.top_p = number(body.get("temperature")), number(body.get("top_p"))
        request.tier, request.max_output = text(body.get("service_tier")), count(body.get("max_tokens"))
        return request

    @staticmethod
    def role(item: Any) -> int:
        """Called for every item of a parsed stream, so it does very little."""
        return Role.BODY

    def read_body(self, body: Json) -> None:
        raise NotImplementedError

    def read_event(self, event: Json) -> None:
        self.read_body(event)

    def read_done(self) -> None:
        """The stream's `[DONE]`."""

    def reply(self) -> Reply:
        return self._reply

    def _read_identity(self, body: Json) -> None:
        reply = self._reply
        reply.id = reply.id or text(body.get("id"))
        reply.model = text(body.get("model")) or reply.model
        reply.tier = text(body.get("service_tier")) or reply.tier
