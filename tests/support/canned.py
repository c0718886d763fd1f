"""Real clients on a transport in memory, for replies and hosts that the scripted provider cannot stand in for."""

import importlib
import json

import pytest
import scripted_formats as formats
from calling import CLAUDE, MESSAGES
from scripted_provider import Reply


def http_of(package):
    """httpx or httpx2, whichever this release of the client uses."""
    return importlib.import_module(pytest.importorskip(package).DefaultHttpxClient.__mro__[1].__module__)


def reply(model, *, input=1000, output=100, **more):
    return Reply(id="reply", model=model, input=input, output=output, call_ids=[], **more)


def chat(model="gpt-4o", usage=None, finish="stop", message=None, choice=None, **more):
    body = formats.chat(reply(model, **more))
    body["usage"] |= usage or {}
    body["choices"][0] |= {"finish_reason": finish, **(choice or {})}
    body["choices"][0]["message"] |= message or {}
    return body


def response(model="gpt-5", *items, usage=None, **more):
    body = formats.response(reply(model))
    return body | {"output": [*items, *body["output"]], "usage": body["usage"] | (usage or {}), **more}


def message(model=CLAUDE, usage=None, stop="end_turn", **more):
    body = formats.message(reply(model))
    return body | {"usage": body["usage"] | (usage or {}), "stop_reason": stop, **more}


def client(package, body, *, url=None, headers=None, status=200, kind=None, **options):
    """It answers each request with `body`: JSON, or an iterable of bytes."""
    module, http = pytest.importorskip(package), http_of(package)

    def answer(request):
        return http.Response(status, headers=headers, **{"json" if isinstance(body, dict) else "content": body})

    kind = getattr(module, kind or {"openai": "OpenAI", "anthropic": "Anthropic"}[package])
    options = ({"base_url": url} if url else {}) | (options or {"api_key": "unused"})
    return kind(http_client=http.Client(transport=http.MockTransport(answer)), max_retries=0, **options)


def send(body, model=None, **options):
    """One call through the API that `body` is a reply of."""
    model = model or body["model"]
    if body.get("type") == "message":
        return client("anthropic", body, **options).messages.create(model=model, messages=MESSAGES, max_tokens=500)
    if body.get("object") == "response":
        return client("openai", body, **options).responses.create(model=model, input=MESSAGES)
    return client("openai", body, **options).chat.completions.create(model=model, messages=MESSAGES)


def events(*payloads):
    for payload in payloads:
        name = f"event: {payload['type']}\n" if "type" in payload else ""
        yield f"{name}data: {json.dumps(payload)}\n\n".encode()
