"""Reads one response of OpenAI's Realtime API."""

from . import output_types
from .base import RequestOption
from .json_values import Json, as_dict
from .openai_media import media_usage
from .openai_responses import Responses


class Realtime(Responses):
    """The format of a realtime response. Its output is like the Responses API's, but its status and usage differ."""

    can_run_in_background = False
    options = Responses.options | {
        "modalities": RequestOption("output_type", output_types.of_modalities),  # The beta uses this key.
        "output_modalities": RequestOption("output_type", output_types.of_modalities),
    }

    def read_event(self, event: Json) -> None:
        if event.get("type") != "response.done":
            super().read_event(event)
            return

        response = as_dict(event.get("response"))
        self.read_body({**response, "incomplete_details": response.get("status_details"), "usage": None})
        self._reply.usage = media_usage(as_dict(response.get("usage")))
        self._reply.final_usage = bool(self._reply.usage)
