"""Reads the requests that can be billed, but whose usage we cannot read. Some are priced from what they ask for."""

import math

from ..._core.facts import OTHER, Endpoint, Plan, Prompt, Request, Usage
from ..._core.prompts import text_size
from .base import WireFormat
from .json_values import Json, text

# OpenAI puts a minute of speech at about 1,250 tokens, and a voice reads about 900 characters in that time.
_AUDIO_TOKENS_PER_CHARACTER = 1.4
# The price list has the fee for a search only among the rates of the models that can search.
_MODEL_WITH_SEARCH_FEE = "gpt-4o"


class Unmetered(WireFormat):
    """The format of a request of which only the model is read. The body of its response is not read at all."""

    operation = OTHER

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        return Request(OTHER, endpoint, text(body.get("model")), Prompt())


class Speech(Unmetered):
    """The format of `/audio/speech`. Some models bill the characters of the text, and the others bill tokens."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        spoken_text = text(body.get("input"))
        if not (spoken_text and request.model):
            return request

        instructions = text(body.get("instructions")) or ""
        usage = Usage(
            input=math.ceil(text_size(spoken_text + instructions)),
            output=math.ceil(len(spoken_text) * _AUDIO_TOKENS_PER_CHARACTER),
            model=request.model,
            units={"input_characters": len(spoken_text)},
        )
        request.plans = lambda: [Plan(usage)]
        return request


class VectorStoreSearch(Unmetered):
    """The format of `/vector_stores/ID/search`, which has a fee for each request."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        request.plans = lambda: [Plan(Usage(model=_MODEL_WITH_SEARCH_FEE, units={"storage_searches": 1}))]
        return request
