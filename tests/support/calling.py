"""Lets one test body drive any API, sync or async."""

import inspect
import json
import ssl
from contextlib import asynccontextmanager
from functools import cache

import pytest

QUESTION = "a private question"
MESSAGES = [{"role": "user", "content": QUESTION}]
CLAUDE = "claude-haiku-4-5"
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def drained(items):
    return [item async for item in items] if hasattr(items, "__aiter__") else list(items)


async def first(items):
    return await anext(items) if hasattr(items, "__anext__") else next(items)


@asynccontextmanager
async def entered(manager):
    if hasattr(manager, "__aenter__"):
        async with manager as value:
            yield value
    else:
        with manager as value:
            yield value


@cache
def tls():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's certificates for each client is slow.


def client_of(package, is_async=False, name=None, **options):
    module, prefix = pytest.importorskip(package), "Async" * is_async
    http = getattr(module, f"Default{prefix}HttpxClient")(verify=tls())
    name = name or {"openai": "OpenAI", "anthropic": "Anthropic"}[package]
    return getattr(module, prefix + name)(http_client=http, **options)


class Chat:
    package, model = "openai", "gpt-4o"

    def __init__(self, is_async=False, **options):
        self.client = client_of(self.package, is_async, **options)
        self.module = pytest.importorskip(self.package)

    @property
    def resource(self):
        return self.client.chat.completions

    def arguments(self, messages=MESSAGES, tools=(), **more):
        offered = {"tools": [self.tool(name) for name in tools]} if tools else {}
        return {"model": self.model, **self.prompt(messages), **offered, **more}

    def create(self, *args, **kwargs):
        return self.resource.create(**self.arguments(*args, **kwargs))

    def prompt(self, messages):
        return {"messages": messages}

    def tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}

    def requests(self, reply):
        """The ids and names of the tools that a reply asks for."""
        return [(call.id, call.function.name) for call in reply.choices[0].message.tool_calls or ()]

    def streamed_requests(self, chunks):
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        return [(call.id, call.function.name) for call in calls]

    def answers(self, requests):
        """The messages that repeat those requests and answer them."""
        calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": "{}"}} for i, name in requests]
        results = [{"role": "tool", "tool_call_id": i, "content": "a private result"} for i, _ in requests]
        return [{"role": "assistant", "tool_calls": calls}, *results]


class Responses(Chat):
    @property
    def resource(self):
        return self.client.responses

    def prompt(self, messages):
        return {"input": messages}

    def tool(self, name):
        return {"type": "function", "name": name, "parameters": SCHEMA}

    def requests(self, reply):
        return [(item.call_id, item.name) for item in reply.output if item.type == "function_call"]

    def streamed_requests(self, events):
        return self.requests(events[-1].response)

    def answers(self, requests):
        calls = [{"type": "function_call", "call_id": i, "name": name, "arguments": "{}"} for i, name in requests]
        return calls + [
            {"type": "function_call_output", "call_id": i, "output": "a private result"} for i, _ in requests
        ]


class Messages(Chat):
    package, model = "anthropic", CLAUDE

    @property
    def resource(self):
        return self.client.messages

    def prompt(self, messages):
        return {"messages": messages, "max_tokens": 500}

    def tool(self, name):
        return {"name": name, "input_schema": SCHEMA}

    def requests(self, reply):
        return [(block.id, block.name) for block in reply.content if block.type == "tool_use"]

    def streamed_requests(self, events):
        blocks = [event.content_block for event in events if event.type == "content_block_start"]
        return [(block.id, block.name) for block in blocks if block.type == "tool_use"]

    def answers(self, requests):
        calls = [{"type": "tool_use", "id": i, "name": name, "input": {}} for i, name in requests]
        results = [{"type": "tool_result", "tool_use_id": i, "content": "a private result"} for i, _ in requests]
        return [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]


class BetaMessages(Messages):
    @property
    def resource(self):
        return self.client.beta.messages


def each_api(*kinds):
    """Parametrizes the `api` fixture."""
    kinds = kinds or (Chat, Responses, Messages)
    cases = [(kind, is_async) for kind in kinds for is_async in (False, True)]
    ids = [f"{kind.package}-{kind.__name__}{'-async' * is_async}" for kind, is_async in cases]
    return pytest.mark.parametrize("api", cases, ids=ids, indirect=True)


def plain(value):
    return json.loads(value.model_dump_json(warnings=False))
