"""Requests that can be billed, and whose usage we cannot read. Some can be priced from what they ask for."""

import math

from ..._core.facts import OTHER, Endpoint, Plan, Prompt, Request, Usage
from ..._core.prompts import text_size
from .base import WireFormat
from .json_values import Json, text

# OpenAI puts a minute of speech at about 1,250 tokens, and a voice reads about 900 characters in that time.
_AUDIO_TOKENS_FOR_A_CHARACTER = 1.4
_HAS_THE_SEARCH_FEE = "gpt-4o"  # The price list has the fee only among the rates of models that can search.


class Unmetered(WireFormat):
    """Only the model that it names is known of it. Its response is left alone."""

    operation = OTHER

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        return Request(OTHER, endpoint, text(body.get("model")), Prompt())


class Speech(Unmetered):
    """The format of `/audio/speech`. Some models bill the characters of the text, and the others tokens."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        said = text(body.get("input"))
        if said and request.model:
            given = math.ceil(text_size(said + (text(body.get("instructions")) or "")))
            spoken = math.ceil(len(said) * _AUDIO_TOKENS_FOR_A_CHARACTER)
            usage = Usage(given, spoken, model=request.model, units={"input_characters": len(said)})
            request.plans = lambda: [Plan(usage)]
        return request


class VectorStoreSearch(Unmetered):
    """The format of `/vector_stores/ID/search`, which has a fee for each request."""

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        request = super().request(body, endpoint, stream)
        request.plans = lambda: [Plan(Usage(model=_HAS_THE_SEARCH_FEE, units={"storage_searches": 1}))]
        return request
