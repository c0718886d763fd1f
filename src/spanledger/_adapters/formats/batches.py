"""OpenAI's and Anthropic's batches. Sending one gives no usage: that is in a later poll, or in its results."""

from dataclasses import fields
from functools import partial

from ..._core.facts import BATCH, Endpoint, Prompt, Reply, Request, Usage
from ..._core.price_list import ANY_REGION
from . import batch_plans
from .anthropic_messages import Messages
from .base import WireFormat
from .json_values import Json, as_dict, as_dicts, text
from .openai_media import image_usage
from .openai_usage import read_usage

_ENDED = ("completed", "expired", "cancelled", "failed")
_SUMMED = [field.name for field in fields(Usage) if field.type is int]
_BAND = 8000  # tokens. Each length at which a list price changes is a multiple of it.
_MAX_SUMS = 1024


class OpenAIBatch(WireFormat):
    """The batch object, which has the sum of its requests' usage once it has ended."""

    operation = BATCH
    has_background = True

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        plans = partial(batch_plans.of_file, body.get("input_file_id"))
        return Request(BATCH, endpoint, None, Prompt(), tier="batch", plans=plans)

    def read_body(self, body: Json) -> None:
        reply, status = self._reply, text(body.get("status")) or ""
        self._read_identity(body)
        reply.tier, reply.retrievable = "batch", True
        reply.complete = status in _ENDED
        reply.queued = not reply.complete
        if reply.queued:
            return
        reply.finish_reasons = [status]
        counts = as_dict(body.get("usage"))
        if counts:
            read_usage(reply, counts, output_expected=False)
        if "/images/" in str(body.get("endpoint")):
            reply.usage = image_usage(counts)
        if status == "failed":
            reply.error = "batch_failed"
        elif not any(usage.input for usage in reply.usage) and as_dict(body.get("request_counts")).get("completed"):
            reply.usage = ()  # It did work, so a count of 0 stands for none.
        reply.final_usage &= bool(reply.usage)
        for usage in reply.usage:
            usage.input_range = 0, usage.input


class AnthropicBatch(WireFormat):
    """The batch object, which never has usage."""

    operation, provider = BATCH, "anthropic"
    has_background = True

    @classmethod
    def request(cls, body: Json, endpoint: Endpoint, stream: bool) -> Request:
        requests = [as_dict(request.get("params")) for request in as_dicts(body.get("requests"))]
        models = {text(request.get("model")) for request in requests}
        prompt = Prompt([request.get("messages") for request in requests], [each.get("system") for each in requests])
        batch = Request(BATCH, endpoint, models.pop() if len(models) == 1 else None, prompt, tier="batch")
        batch.plans = lambda: batch_plans.of_requests(Messages.request(each, endpoint, False) for each in requests)
        return batch

    def read_body(self, body: Json) -> None:
        self._read_identity(body)
        self._reply.queued = self._reply.retrievable = True


class AnthropicBatchResults(WireFormat):
    """A line for each request. They are summed by what their price depends on, as there can be 100,000."""

    operation, provider = BATCH, "anthropic"
    is_json_lines = True

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[tuple[object, ...], Usage] = {}
        self._regions: set[str | None] = set()
        self._unread = False  # whether a request succeeded with no usage

    def read_body(self, body: Json) -> None:
        result = as_dict(body.get("result"))
        if result.get("type") != "succeeded":
            return
        reader = Messages()
        reader.read_body(as_dict(result.get("message")))
        one = reader.reply()
        self._unread |= not one.final_usage
        self._regions.add(None if one.region in ANY_REGION else one.region)
        if len(self._regions) > 1:  # One premium is applied to the whole call, so a mix must be flagged.
            self._regions = {"several"}
        for usage in one.usage:
            self._add(usage, usage.model or one.model)

    def read_end(self) -> None:
        self._reply.complete = True

    def reply(self) -> Reply:
        reply = self._reply
        reply.tier, reply.region, reply.retrievable = "batch", next(iter(self._regions), None), True
        reply.usage = list(self._sums.values()) or [Usage(stated_cost=0)]
        reply.model, reply.final_usage = reply.usage[-1].model, reply.complete and not self._unread
        return reply

    def _add(self, usage: Usage, model: str | None) -> None:
        key = model, usage.stated_cost, -(-usage.input // _BAND)
        if key not in self._sums and len(self._sums) >= _MAX_SUMS:
            self._unread = True
            return
        total = self._sums.setdefault(key, Usage(model=model, stated_cost=usage.stated_cost))
        for name in _SUMMED:
            setattr(total, name, getattr(total, name) + getattr(usage, name))
        for unit, amount in (usage.units or {}).items():
            total.add_unit(unit, amount)
        least, most = total.input_range or (usage.input, usage.input)
        total.input_range = min(least, usage.input), max(most, usage.input)
