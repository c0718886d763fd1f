"""Reads OpenAI's and Anthropic's batches.

The response to sending a batch has no usage. The usage is in a later poll, or in the batch's results.
"""

import math
from dataclasses import fields
from functools import partial

from ..._core.facts import BATCH, Endpoint, Plan, Prompt, Reply, Request, Usage
from ..._core.price_list import ANY_REGION
from . import batch_plans
from .anthropic_messages import Messages
from .base import WireFormat
from .json_values import Json, as_dict, as_dicts, text
from .openai_media import image_usage
from .openai_usage import read_usage

_ENDED_STATUSES = ("completed", "expired", "cancelled", "failed")
_COUNT_FIELDS = [field.name for field in fields(Usage) if field.type is int]
_LENGTH_BAND_TOKENS = 8000  # Each prompt length at which a list price changes is a multiple of this.
_MAX_SUMS = 1024


class OpenAIBatch(WireFormat):
    """The format of OpenAI's batch object, which has the sum of its requests' usage once the batch has ended."""

    operation = BATCH
    can_run_in_background = True

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        plans = partial(batch_plans.of_file, body.get("input_file_id"))
        return Request(BATCH, endpoint, model=None, prompt=Prompt(), tier="batch", plans=plans)

    def read_body(self, body: Json) -> None:
        reply = self._reply
        status = text(body.get("status")) or ""
        self._read_common_fields(body)
        reply.tier = "batch"
        reply.retrievable = True
        reply.complete = status in _ENDED_STATUSES
        reply.queued = not reply.complete
        if reply.queued:
            return

        reply.finish_reasons = [status]
        counts = as_dict(body.get("usage"))
        if counts:
            read_usage(reply, counts, output_expected=False)
        if "/images/" in str(body.get("endpoint")):
            reply.usage = image_usage(counts)

        did_work = as_dict(body.get("request_counts")).get("completed")
        if status == "failed":
            reply.error = "batch_failed"
        elif did_work and not any(usage.input for usage in reply.usage):
            reply.usage = ()  # A count of 0 for requests that were completed means that nothing was counted.

        if not reply.usage:
            reply.final_usage = False
        for usage in reply.usage:
            usage.input_range = (0, usage.input)


class AnthropicBatch(WireFormat):
    """The format of Anthropic's batch object, which never has usage."""

    operation = BATCH
    provider = "anthropic"
    can_run_in_background = True

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        bodies = [as_dict(entry.get("params")) for entry in as_dicts(body.get("requests"))]
        models = {text(params.get("model")) for params in bodies}
        model = models.pop() if len(models) == 1 else None
        prompt = Prompt(
            messages=[params.get("messages") for params in bodies],
            system=[params.get("system") for params in bodies],
        )

        def plans() -> list[Plan]:
            return batch_plans.of_requests(Messages.request(params, endpoint, stream=False) for params in bodies)

        return Request(BATCH, endpoint, model, prompt, tier="batch", plans=plans)

    def read_body(self, body: Json) -> None:
        self._read_common_fields(body)
        self._reply.queued = True
        self._reply.retrievable = True


class AnthropicBatchResults(WireFormat):
    """The format of the results of an Anthropic batch, which have a line for each request.

    There can be 100,000 lines, so those that are priced alike are summed as they are read.
    """

    operation = BATCH
    provider = "anthropic"
    is_json_lines = True

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[tuple[object, ...], Usage] = {}
        self._regions: set[str | None] = set()
        self._has_missing_usage = False  # Whether a request succeeded whose usage is not in the sums.

    def read_body(self, body: Json) -> None:
        result = as_dict(body.get("result"))
        if result.get("type") != "succeeded":
            return

        reader = Messages()
        reader.read_body(as_dict(result.get("message")))
        message = reader.reply()
        if not message.final_usage:
            self._has_missing_usage = True

        self._regions.add(None if message.region in ANY_REGION else message.region)
        if len(self._regions) > 1:  # One region's premium is applied to the whole call, so a mix must be flagged.
            self._regions = {"several"}

        for usage in message.usage:
            self._add_to_sums(usage, usage.model or message.model)

    def read_end(self) -> None:
        self._reply.complete = True

    def reply(self) -> Reply:
        reply = self._reply
        reply.tier = "batch"
        reply.region = next(iter(self._regions), None)
        reply.retrievable = True
        reply.usage = list(self._sums.values()) or [Usage(stated_cost=0)]
        reply.model = reply.usage[-1].model
        reply.final_usage = reply.complete and not self._has_missing_usage
        return reply

    def _add_to_sums(self, usage: Usage, model: str | None) -> None:
        """Add one request's usage to the sum of the requests that are priced at the same rates."""
        length_band = math.ceil(usage.input / _LENGTH_BAND_TOKENS)
        key = (model, usage.stated_cost, length_band)
        if key not in self._sums and len(self._sums) >= _MAX_SUMS:
            self._has_missing_usage = True
            return

        total = self._sums.setdefault(key, Usage(model=model, stated_cost=usage.stated_cost))
        for name in _COUNT_FIELDS:
            setattr(total, name, getattr(total, name) + getattr(usage, name))
        for unit, amount in (usage.units or {}).items():
            total.add_unit(unit, amount)

        least, most = total.input_range or (usage.input, usage.input)
        total.input_range = (min(least, usage.input), max(most, usage.input))
