"""A scripted reply in OpenAI's and Anthropic's formats, whole or as events. `None` marks the middle of a stream."""

import json
import re


def words_of(reply):
    """The text in pieces, with the middle after the first."""
    first, *rest = re.findall(r"\s*\S+", "" if reply.tools else reply.text) or [""]
    return [first, None, *rest]


def calls_of(reply):
    return [(call_id, *tool) for call_id, tool in zip(reply.call_ids, reply.tools, strict=True)]


def _chat_usage(reply):
    counts = {"prompt_tokens": reply.input, "completion_tokens": reply.output}
    details = {"total_tokens": reply.input + reply.output, "prompt_tokens_details": {"cached_tokens": reply.cached}}
    return {"usage": counts | details} if reply.reports_usage else {}


def _chat_head(reply, kind):
    return {"id": reply.id, "object": kind, "created": 1, "model": reply.model}


def _chat_finish(reply):
    return "length" if reply.truncated else "tool_calls" if reply.tools else "stop"


def _chat_calls(reply):
    return [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in calls_of(reply)
    ]


def chat(reply):
    said = {"content": None, "tool_calls": _chat_calls(reply)} if reply.tools else {"content": reply.text}
    choice = {"index": 0, "message": {"role": "assistant", **said}, "finish_reason": _chat_finish(reply)}
    return {**_chat_head(reply, "chat.completion"), "choices": [choice], **_chat_usage(reply), **reply.extra}


def _chunks(reply, request, kind, choices):
    head = _chat_head(reply, kind) | reply.extra
    for choice in choices:
        yield choice and {**head, "choices": [{"index": 0, "finish_reason": None, **choice}]}
    if reply.reports_usage and (request.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], **_chat_usage(reply)}
    yield "[DONE]"


def chat_events(reply, request):
    choices = [
        {"delta": {"role": "assistant"}},
        *(None if word is None else {"delta": {"content": word}} for word in words_of(reply)),
        *({"delta": {"tool_calls": [{"index": n, **call}]}} for n, call in enumerate(_chat_calls(reply))),
        {"delta": {}, "finish_reason": _chat_finish(reply)},
    ]
    return _chunks(reply, request, "chat.completion.chunk", choices)


def completion(reply):
    choice = {"index": 0, "text": reply.text, "finish_reason": _chat_finish(reply), "logprobs": None}
    return {**_chat_head(reply, "text_completion"), "choices": [choice], **_chat_usage(reply), **reply.extra}


def completion_events(reply, request):
    words = [None if word is None else {"text": word, "logprobs": None} for word in words_of(reply)]
    last = {"text": "", "logprobs": None, "finish_reason": _chat_finish(reply)}
    return _chunks(reply, request, "text_completion", [*words, last])


def embeddings(reply):
    usage = {"prompt_tokens": reply.input, "total_tokens": reply.input}
    data = [{"object": "embedding", "index": 0, "embedding": [0.6, 0.8]}]
    return {"object": "list", "model": reply.model, "data": data, "usage": usage, **reply.extra}


def response(reply):
    calls = [
        {"type": "function_call", "id": f"fc-{id_}", "call_id": id_, "name": name, "arguments": json.dumps(arguments)}
        for id_, name, arguments in calls_of(reply)
    ]
    text = {"type": "output_text", "text": reply.text, "annotations": []}
    said = {"type": "message", "id": f"msg-{reply.id}", "role": "assistant", "status": "completed", "content": [text]}
    usage = {
        "input_tokens": reply.input,
        "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
        "output_tokens": reply.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.input + reply.output,
    }
    return {
        "id": reply.id,
        "object": "response",
        "created_at": 1,
        "model": reply.model,
        "status": "incomplete" if reply.truncated else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if reply.truncated else None,
        "output": calls or [said],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "usage": usage if reply.reports_usage else None,
        **reply.extra,
    }


def response_events(reply, request):
    whole = response(reply)
    events = [{"type": "response.created", "response": {**whole, "status": "in_progress", "output": [], "usage": None}}]
    for n, item in enumerate(whole["output"]):
        empty = {"arguments": ""} if reply.tools else {"content": []}
        events.append({"type": "response.output_item.added", "output_index": n, "item": item | empty})
        at = {"item_id": item["id"], "output_index": n, "content_index": 0}
        if reply.tools:
            events += [{"type": "response.function_call_arguments.delta", **at, "delta": item["arguments"]}, None]
        else:
            events.append({"type": "response.content_part.added", **at, "part": {**item["content"][0], "text": ""}})
            delta = {"type": "response.output_text.delta", **at, "logprobs": []}
            events += [None if word is None else {**delta, "delta": word} for word in words_of(reply)]
        events.append({"type": "response.output_item.done", "output_index": n, "item": item})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return [event and {**event, "sequence_number": n} for n, event in enumerate(events)]


def message(reply):
    calls = [{"type": "tool_use", "id": id_, "name": name, "input": given} for id_, name, given in calls_of(reply)]
    usage = {
        "input_tokens": reply.input - reply.cached,
        "cache_read_input_tokens": reply.cached,
        "output_tokens": reply.output,
    }
    return {
        "id": reply.id,
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": calls or [{"type": "text", "text": reply.text}],
        "stop_reason": "max_tokens" if reply.truncated else "tool_use" if calls else "end_turn",
        "usage": usage if reply.reports_usage else {},
        **reply.extra,
    }


def message_events(reply, request):
    whole = message(reply)
    start = {"content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": whole | start}
    for n, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            deltas.append(None)
        else:
            empty, deltas = {"text": ""}, [word and {"type": "text_delta", "text": word} for word in words_of(reply)]
        yield {"type": "content_block_start", "index": n, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": n, "delta": delta} if delta else None
        yield {"type": "content_block_stop", "index": n}
    usage = {"output_tokens": reply.output} if reply.reports_usage else {}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


# By a part of the path, the most particular first.
FORMATS = {
    "/chat/completions": (chat, chat_events),
    "/completions": (completion, completion_events),
    "/embeddings": (embeddings, None),
    "/responses": (response, response_events),
    "/messages": (message, message_events),
}
