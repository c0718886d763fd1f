"""Reads a model's reply in the form that LangChain gives it.

A patched client or transport below LangChain sees more of the reply. When its handle has joined the call, the handles
here read only the tool calls, for the ids that LangChain gives them.
"""

from collections import Counter
from typing import Any

from ..._core.facts import Reply, Request, ToolRequest
from ..._core.outcome import Ending
from ..._recorder import CallHandle
from ..formats.gemini_grounding import Grounding
from ..formats.json_values import as_dict, as_dicts, text
from . import messages


class ModelHandle(CallHandle):
    """A call to a chat or text model.

    One call may be given chunks and then a whole result. A graph or a callback can make a model stream inside `invoke`.
    """

    reads_items = True
    _unasked_cache: object = None  # the model's cache, until the model has looked the prompt up
    _reply: Reply | None = None  # what we have read of the reply, unless a handle below reads it
    # What is billed beside the tokens of `_reply`. These are made with it.
    _units: Counter[str]
    _grounding: Grounding

    def __init__(self, request: Request, *, internal: bool, ancestry: tuple[int, ...] | None) -> None:
        super().__init__(request, framework=True, internal=internal, ancestry=ancestry)
        self.streams = request.stream

        # A streamed tool call's slot is its index, or else its id. A later call can take over an earlier call's slot.
        self._tool_requests_by_slot: dict[object, ToolRequest] = {}
        self._tool_requests_in_order: list[ToolRequest] = []

    def expect_lookup(self, cache: object) -> None:
        """Put off admission until the model has asked this cache. A hit is free, so only a miss goes to the budgets."""
        self._unasked_cache = cache

    def claim_lookup(self, cache: object) -> bool:
        """Return True for the first look-up in the cache that this call waits for. After it, `admit` takes effect."""
        if self._unasked_cache is not cache:
            return False
        self._unasked_cache = None
        return True

    def admit(self) -> None:
        if self.owner and self._unasked_cache is None:
            super().admit()

    async def admit_async(self) -> None:
        if self.owner and self._unasked_cache is None:
            await super().admit_async()

    def returned(self, result: Any) -> None:
        # A text model gives one list of choices for each prompt. A chat model gives its choices directly, and each of
        # those becomes a list of one here.
        choice_lists = []
        for generation in result.generations:
            choice_lists.append(generation if isinstance(generation, list) else [generation])

        message = None  # Only a chat model gives a message.
        if choice_lists and choice_lists[0]:
            message = getattr(choice_lists[0][0], "message", None)

        if message is not None:
            self.tools_requested(messages.tool_requests(message))
        if not self.joined:
            self._read_result(choice_lists, message, result.llm_output)

    def yielded(self, chunk: Any) -> bool:
        if not self.joined:
            reply = self._open_reply()
            messages.read_message(reply, chunk)
            units = messages.units_in(chunk)
            if units:
                self._units.update(units)
            self._read_fees(getattr(chunk, "response_metadata", None))
            # Some providers send usage after the last chunk, so the call stays open for an app that reads on.
            if getattr(chunk, "chunk_position", None) == "last":
                reply.complete = True

        if not self.joined or self.by_transport:
            parts = getattr(chunk, "tool_call_chunks", None) or getattr(chunk, "tool_calls", None)
            for part in as_dicts(parts):
                self._add_tool_call_part(part)
        return False

    def end(self, error: BaseException | None = None, ending: Ending | None = None) -> None:
        reply = self._reply
        if reply:
            # A stream can report its input first, and its output only after it has said that it is done.
            has_output_count = bool(reply.usage and reply.usage[0].output)
            awaits_output_count = bool(reply.usage) and not has_output_count
            if isinstance(error, GeneratorExit) and reply.complete and not awaits_output_count:
                error = None  # The app has closed the stream at its end.

            reply.complete = error is None
            reply.final_usage = error is None or (has_output_count and bool(reply.finish_reasons))
            reply.tier = reply.tier or self.request.tier
            if reply.usage:
                messages.add_units(reply, self._units)
                self._grounding.add_fees(reply.usage[0], reply.model)
                reply.sources = self._grounding.sources

        if self._unasked_cache is not None and (self.joined or reply):
            self.went_unasked()  # The model skipped its cache, so the call was sent without admission.
        self.context = None  # The context refers to this handle, which would make a reference cycle.
        super().end(error, ending)

    def _open_reply(self) -> Reply:
        """Return the reply that is being read. The first call makes it, and reports that the provider has responded."""
        if self._reply is None:
            reply = Reply()
            self._reply = reply
            self._units = Counter()
            self._grounding = Grounding()
            self.progress.responded(lambda: reply, streaming=self.streams)
        return self._reply

    def _read_result(self, choice_lists: list[list[Any]], message: Any, llm_output: object) -> None:
        """Read a whole result, in place of any chunks that came before it. `message` is None for a text model."""
        self._reply = None
        reply = self._open_reply()

        # Every choice repeats the whole usage, so only the first choice for each prompt is read.
        if message is None:
            first_choices = [choices[0] for choices in choice_lists if choices]
            for choice in first_choices:
                messages.read_message(reply, choice.text, llm_output, choice.generation_info)
        else:
            first_choices = [choice_lists[0][0]]
            messages.read_message(reply, message, llm_output, first_choices[0].generation_info)

        all_choices = []
        for choices in choice_lists:
            all_choices += choices
        if len(all_choices) > 1:
            reply.finish_reasons = _finish_reasons_of(reply, all_choices)

        self._read_fees(llm_output)
        for choice in all_choices:
            choice_message = getattr(choice, "message", None)
            self._units.update(messages.units_in(choice_message))
            self._read_fees(getattr(choice_message, "response_metadata", None))

        messages.read_provider_usage(reply, llm_output, getattr(message, "response_metadata", None))
        if message is None and not reply.usage:
            for choice in first_choices:
                usage = as_dict(choice.generation_info).get("usage_metadata")
                messages.add_usage(reply, as_dict(usage))
        if self.progress.cached:
            reply.usage = ()

    def _read_fees(self, metadata: object) -> None:
        """Read what changes the price from the provider's own objects, which LangChain passes on as they are."""
        if not metadata:
            return
        fields = as_dict(metadata)
        self._grounding.read(fields.get("grounding_metadata"))
        for key in ("token_usage", "usage"):
            tier = text(as_dict(fields.get(key)).get("service_tier"))
            if tier:
                self._open_reply().tier = tier

    def _add_tool_call_part(self, part: Any) -> None:
        """Add one streamed piece of a tool call. It either begins a call, or continues the arguments of one."""
        call_id = text(part.get("id"))
        index = part.get("index")
        slot = call_id if index is None else index

        request = self._tool_requests_by_slot.get(slot)
        if request is None or call_id not in (None, request.id):
            request = ToolRequest(call_id, text(part.get("name")) or "")
            self._tool_requests_by_slot[slot] = request
            if self.joined:  # Where the wire has no ids, LangChain has made them up, and the app will use those.
                self._tool_requests_in_order.append(request)
                self.tools_requested(self._tool_requests_in_order)
            else:
                self._open_reply().tool_requests.append(request)

        arguments = part.get("args") or ""
        if isinstance(arguments, str):
            request.arguments = f"{request.arguments}{arguments}"
        else:
            request.arguments = arguments


def _finish_reasons_of(reply: Reply, choices: list[Any]) -> list[str]:
    """Return the finish reason of each choice that has one, and give `reply` any other signs of how they ended."""
    reasons = []
    for choice in choices:
        message_metadata = getattr(getattr(choice, "message", None), "response_metadata", None)
        from_choice = messages.read_ending(reply, as_dict(choice.generation_info))
        from_message = messages.read_ending(reply, as_dict(message_metadata))
        reasons += from_choice or from_message
    return reasons


class EventsHandle(ModelHandle):
    """A call that streams v3 events. Its reader stops at `message-finish`, and does not exhaust the stream."""

    def yielded(self, event: Any) -> bool:
        event_type = event.get("event")
        block = as_dict(event.get("content"))
        is_tool_call = event_type == "content-block-finish" and block.get("type") in ("tool_call", "invalid_tool_call")
        if is_tool_call and (not self.joined or self.by_transport):
            self._add_tool_call_part({**block, "index": None})

        is_last: bool = event_type == "message-finish"
        if not self.joined:
            reply = self._open_reply()
            messages.read_block(reply, event.get("delta"))
            messages.read_metadata(reply, event.get("metadata"))
            if is_last:
                messages.read_metadata(reply, event)
                messages.add_usage(reply, as_dict(event.get("usage")))
        return is_last


class DecisionHandle(ModelHandle):
    """A call to a decision model."""

    def returned(self, response: Any) -> None:
        if not self.joined:
            model = text(response.model)
            reply = self._open_reply()
            reply.model = model
            messages.add_usage(reply, as_dict(response.usage))
