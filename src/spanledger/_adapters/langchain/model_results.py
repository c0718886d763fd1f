"""Reads a model's reply as LangChain gives it. That counts only when no client of ours is below, which sees more."""

from collections import Counter
from typing import Any

from ..._core.facts import Reply, Request, ToolRequest
from ..._core.outcome import Ending
from ..._recorder import CallHandle
from ..formats.gemini_grounding import Grounding
from ..formats.json_values import as_dict, as_dicts, text
from . import messages


class ModelHandle(CallHandle):
    """A call to a chat or text model. A graph or a callback can make one stream that returns its reply whole."""

    reads_items = True
    cache: object = None  # until it has been asked: a hit is free, so only a miss is put to the budgets
    _reply: Reply | None = None  # unless a handle below reads it

    def __init__(self, request: Request, internal: bool, ancestry: tuple[int, ...] | None) -> None:
        super().__init__(request, framework=True, internal=internal, ancestry=ancestry)
        self.streams = request.stream
        self._units: Counter[str] = Counter()
        self._grounding = Grounding()
        self._requests: dict[object, ToolRequest] = {}
        self._asked: list[ToolRequest] = []  # the same in order, with those whose slot was taken again

    def admit(self) -> None:
        if self.owner and self.cache is None:
            super().admit()

    async def admit_async(self) -> None:
        if self.owner and self.cache is None:
            await super().admit_async()

    def returned(self, result: Any) -> None:
        # A chat model gives a list of choices, and a text model one such list for each prompt.
        found = [choices if isinstance(choices, list) else [choices] for choices in result.generations]
        message = getattr(found[0][0], "message", None) if found and found[0] else None
        if message is not None:
            self.tools_requested(messages.tool_requests(message))
        if self.joined:
            return
        self._reply = None  # It replaces the chunks that were seen on the way.
        reply = self._seen()
        # Every choice repeats the whole usage.
        firsts = [choices[0] for choices in (found if message is None else found[:1]) if choices]
        for first in firsts:
            said = first.text if message is None else message
            messages.read_message(reply, said, result.llm_output, first.generation_info)
        if len(choices := [choice for listed in found for choice in listed]) > 1:
            reply.finish_reasons = [reason for choice in choices for reason in _reasons_of(reply, choice)]
        self._units = sum((Counter(messages.units_in(getattr(c, "message", None))) for c in choices), Counter())
        self._grounding = Grounding()
        self._read_fees(result.llm_output)
        for choice in choices:
            self._read_fees(getattr(getattr(choice, "message", None), "response_metadata", None))
        messages.read_provider_usage(reply, result.llm_output, getattr(message, "response_metadata", None))
        if message is None and not reply.usage:
            for first in firsts:
                messages.add_usage(reply, as_dict(as_dict(first.generation_info).get("usage_metadata")))
        if self.cached:
            reply.usage = ()

    def yielded(self, chunk: Any) -> bool:
        if not self.joined:
            messages.read_message(self._seen(), chunk)
            if units := messages.units_in(chunk):
                self._units.update(units)
            self._read_fees(getattr(chunk, "response_metadata", None))
            # Some providers send usage after this chunk, so the call stays open for an app that reads on.
            self._seen().complete |= getattr(chunk, "chunk_position", None) == "last"
        if not self.joined or self.by_transport:
            for part in as_dicts(getattr(chunk, "tool_call_chunks", None) or getattr(chunk, "tool_calls", None)):
                self._add_request(part)
        return False

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        if reply := self._reply:
            # A stream can report its input first, and its output only after it has said that it is done.
            counted = bool(reply.usage and reply.usage[0].output)
            if reply.complete and (counted or not reply.usage) and isinstance(error, GeneratorExit):
                error = None
            reply.complete = error is None
            reply.final_usage = error is None or (counted and bool(reply.finish_reasons))
            reply.tier = reply.tier or self.request.tier
            if reply.usage:
                messages.add_units(reply, self._units)
                self._grounding.add_fees(reply.usage[0], reply.model)
                reply.sources = self._grounding.sources
        if self.cache is not None and (self.joined or self._reply):
            self.went_unasked()  # The model went past its cache.
        self.context = None  # It refers to this handle.
        super().end(error, ending)

    def _seen(self) -> Reply:
        if self._reply is None:
            reply = self._reply = Reply()
            self.responded(lambda: reply, streaming=self.streams)
        return self._reply

    def _read_fees(self, metadata: object) -> None:
        """Read what changes the price from the provider's own objects, which LangChain passes on as they are."""
        if not metadata:
            return
        fields = as_dict(metadata)
        self._grounding.read(fields.get("grounding_metadata"))
        for key in ("token_usage", "usage"):
            tier = text(as_dict(fields.get(key)).get("service_tier"))
            if tier:
                self._seen().tier = tier

    def _add_request(self, part: Any) -> None:
        call_id, index = text(part.get("id")), part.get("index")
        slot = call_id if index is None else index
        request = self._requests.get(slot)
        if request is None or call_id not in (None, request.id):
            request = self._requests[slot] = ToolRequest(call_id, text(part.get("name")) or "")
            if self.joined:  # Where the wire has no ids, LangChain has made them up.
                self._asked.append(request)
                self.tools_requested(self._asked)
            else:
                self._seen().tool_requests.append(request)
        given = part.get("args") or ""
        request.arguments = f"{request.arguments}{given}" if isinstance(given, str) else given


def _reasons_of(reply: Reply, choice: Any) -> list[str]:
    infos = choice.generation_info, getattr(getattr(choice, "message", None), "response_metadata", None)
    return [reason for info in infos for reason in messages.read_ending(reply, as_dict(info))][:1]


class EventsHandle(ModelHandle):
    """The v3 event stream, whose consumer stops at `message-finish` without exhausting it."""

    def yielded(self, event: Any) -> bool:
        kind, block = event.get("event"), as_dict(event.get("content"))
        asks = kind == "content-block-finish" and block.get("type") in ("tool_call", "invalid_tool_call")
        if asks and (not self.joined or self.by_transport):
            self._add_request({**block, "index": None})
        if not self.joined:
            reply = self._seen()
            messages.read_block(reply, event.get("delta"))
            messages.read_metadata(reply, event.get("metadata"))
            if kind == "message-finish":
                messages.read_metadata(reply, event)
                messages.add_usage(reply, as_dict(event.get("usage")))
        return bool(kind == "message-finish")


class DecisionHandle(ModelHandle):
    """A call to a decision model."""

    def returned(self, response: Any) -> None:
        if not self.joined:
            self._seen().model = text(response.model)
            messages.add_usage(self._seen(), as_dict(response.usage))
