"""A scripted reply in Gemini's, Bedrock's and Ollama's formats. `None` marks the middle of a stream."""

import base64
import json
import struct
import zlib

import scripted_formats
from scripted_formats import calls_of, words_of


def sse(event):
    name = f"event: {event['type']}\n" if event != "[DONE]" and "type" in event else ""
    return f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()


def json_line(event):
    return json.dumps(event).encode() + b"\n"


def aws_frame(event, message_type="event"):
    ((kind, payload),) = event.items()
    fields = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in fields.items()
    )
    rest = headers + json.dumps(payload).encode()
    frame = struct.pack(">II", len(rest) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + rest
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_chunk(event):
    return aws_frame({"chunk": {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}})


CONTENT_TYPES = {
    sse: "text/event-stream",
    json_line: "application/x-ndjson",
    **dict.fromkeys((aws_frame, aws_chunk), "application/vnd.amazon.eventstream"),
}


def _gemini(reply, parts, **candidate):
    said = {"content": {"role": "model", "parts": parts}, **candidate}
    return {"responseId": reply.id, "modelVersion": reply.model, "candidates": [said]}


def gemini(reply, text=None):
    """A third of the output is thought. Its tool calls have no ids."""
    calls = [{"functionCall": {"name": name, "args": given}} for _, name, given in calls_of(reply)]
    parts, thoughts = calls or [{"text": reply.text if text is None else text}], reply.output // 3
    counts = {"promptTokenCount": reply.input, "cachedContentTokenCount": reply.cached, "thoughtsTokenCount": thoughts}
    counts |= {"candidatesTokenCount": reply.output - thoughts, "totalTokenCount": reply.input + reply.output}
    whole = _gemini(reply, parts, finishReason="MAX_TOKENS" if reply.truncated else "STOP")
    return whole | ({"usageMetadata": counts} if reply.reports_usage else {}) | reply.extra


def gemini_events(reply, request):
    """Only the last chunk's counts are right."""
    early = {"usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 1}}
    words = [None if word is None else _gemini(reply, [{"text": word}]) | early for word in words_of(reply)]
    return [*words, gemini(reply, "")]


def interaction(reply):
    calls = [
        {"type": "function_call", "id": id_, "name": name, "arguments": given} for id_, name, given in calls_of(reply)
    ]
    thoughts = reply.output // 3
    usage = {"total_input_tokens": reply.input, "total_cached_tokens": reply.cached, "total_thought_tokens": thoughts}
    usage |= {"total_output_tokens": reply.output - thoughts, "total_tokens": reply.input + reply.output}
    return {
        "id": reply.id,
        "model": reply.model,
        "status": "incomplete" if reply.truncated else "requires_action" if calls else "completed",
        "steps": calls or [{"type": "model_output", "content": [{"type": "text", "text": reply.text}]}],
        **({"usage": usage} if reply.reports_usage else {}),
        **reply.extra,
    }


def interaction_events(reply, request):
    whole = interaction(reply)
    yield {"event_type": "interaction.created", "interaction": {"id": reply.id, "status": "in_progress"}}
    for index, step in enumerate(whole.pop("steps")):
        yield {"event_type": "step.start", "index": index, "step": step if reply.tools else {"type": "model_output"}}
    for word in words_of(reply):
        delta = {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": word}}
        yield None if word is None else delta
    yield {"event_type": "interaction.completed", "interaction": whole}
    yield "[DONE]"


def converse(reply):
    calls = [{"toolUse": {"toolUseId": id_, "name": name, "input": given}} for id_, name, given in calls_of(reply)]
    usage = {"inputTokens": reply.input - reply.cached, "cacheReadInputTokens": reply.cached}
    usage |= {"outputTokens": reply.output, "totalTokens": reply.input + reply.output}
    return {
        "output": {"message": {"role": "assistant", "content": calls or [{"text": reply.text}]}},
        "stopReason": "max_tokens" if reply.truncated else "tool_use" if calls else "end_turn",
        "metrics": {"latencyMs": 1},
        **({"usage": usage} if reply.reports_usage else {}),
        **reply.extra,
    }


def converse_events(reply, request):
    whole = converse(reply)
    yield {"messageStart": {"role": "assistant"}}
    for word in words_of(reply):
        yield None if word is None else {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": word}}}
    for index, (id_, name, given) in enumerate(calls_of(reply), 1):
        at = {"contentBlockIndex": index}
        yield {"contentBlockStart": {**at, "start": {"toolUse": {"toolUseId": id_, "name": name}}}}
        yield {"contentBlockDelta": {**at, "delta": {"toolUse": {"input": json.dumps(given)}}}}
        yield {"contentBlockStop": at}
    yield {"messageStop": {"stopReason": whole.pop("stopReason")}}
    yield {"metadata": {key: value for key, value in whole.items() if key != "output"}}


def invoked_events(reply, request):
    """Claude's, through InvokeModel."""
    *events, last = scripted_formats.message_events(reply, request)
    counts = {"inputTokenCount": reply.input - reply.cached, "outputTokenCount": reply.output}
    metrics = {"amazon-bedrock-invocationMetrics": counts | {"cacheReadInputTokenCount": reply.cached}}
    return [*events, last | (metrics if reply.reports_usage else {})]


def ollama(reply, text=None):
    """Its tool calls have no ids."""
    calls = [{"function": {"name": name, "arguments": given}} for _, name, given in calls_of(reply)]
    said = {"content": "", "tool_calls": calls} if calls else {"content": reply.text if text is None else text}
    counts = {"prompt_eval_count": reply.input, "prompt_eval_cached_count": reply.cached, "eval_count": reply.output}
    return {
        "model": reply.model,
        "message": {"role": "assistant", **said},
        "done": True,
        "done_reason": "length" if reply.truncated else "stop",
        **(counts if reply.reports_usage else {}),
        **reply.extra,
    }


def ollama_events(reply, request):
    for word in words_of(reply):
        said = {"model": reply.model, "message": {"role": "assistant", "content": word}, "done": False}
        yield None if word is None else said
    yield ollama(reply, "")


# By a part of the path: a whole reply, its events, and how those are framed.
FORMATS = {
    **{route: (*format_, sse) for route, format_ in scripted_formats.FORMATS.items()},
    "enerateContent": (gemini, gemini_events, sse),
    "/interactions": (interaction, interaction_events, sse),
    "/converse": (converse, converse_events, aws_frame),
    "/invoke": (scripted_formats.message, invoked_events, aws_chunk),
    "/api/chat": (ollama, ollama_events, json_line),
}
