"""Reads TypeSafe's System One API, which answers questions about a state and writes no text."""

from ..._core.facts import Usage
from .base import WireFormat
from .json_values import Json, as_dict, count


class SystemOne(WireFormat):
    """The format of `/v1/systemone`."""

    operation = "text_completion"
    provider = "typesafe"
    prompt_keys = ("state", "questions")

    def read_body(self, body: Json) -> None:
        reply = self._reply
        self._read_common_fields(body)
        reply.complete = True

        usage = as_dict(body.get("usage"))
        input_tokens = count(usage.get("input_tokens"))
        if input_tokens is not None:
            output_tokens = count(usage.get("output_tokens")) or 0
            reply.usage = [Usage(input=input_tokens, output=output_tokens)]
            reply.final_usage = True
