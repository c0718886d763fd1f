"""Models that answer from the scripted provider: the real clients, and stand-ins for any other provider."""

import json
import ssl
from functools import cache
from typing import Any

import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.messages import AIMessage, AIMessageChunk, convert_to_openai_messages
from langchain_core.outputs import (
    ChatGeneration,
    ChatGenerationChunk,
    ChatResult,
    Generation,
    GenerationChunk,
    LLMResult,
)
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from scripted_provider import Asked

CLAUDE = "claude-haiku-4-5"
# A test may use a model from several event loops, and a kept connection belongs to one.
_COMMON = {"max_retries": 0, "default_headers": {"connection": "close"}}


class ProviderError(Exception):
    pass


def _ask(server, body):
    reply, _ = server.answer(Asked("/other", {}, body))
    if reply.wait:
        reply.wait()
    if reply.status != 200:
        raise ProviderError(reply.error)
    return reply


def _usage(given, written, cached=0):
    counts = {"input_tokens": given, "output_tokens": written, "total_tokens": given + written}
    return counts | ({"input_token_details": {"cache_read": cached}} if cached else {})


class ChatOther(BaseChatModel):
    """A provider whose client spanledger cannot see."""

    server: Any
    model: str = "other-large"

    @property
    def _llm_type(self):
        return "other"

    def bind_tools(self, tools, *, tool_choice=None, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)  # It cannot force one.

    def _reply(self, messages, kwargs):
        body = {"model": self.model, "messages": convert_to_openai_messages(messages), "tools": kwargs.get("tools")}
        reply = _ask(self.server, body)
        calls = [
            {"id": id_, "name": name, "args": given}
            for id_, (name, given) in zip(reply.call_ids, reply.tools, strict=True)
        ]
        return reply, calls, {"model_name": reply.model, "finish_reason": "length" if reply.truncated else "stop"}

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        reply, calls, metadata = self._reply(messages, kwargs)
        usage = _usage(reply.input, reply.output, reply.cached) if reply.reports_usage else None
        said = "" if calls else reply.text
        message = AIMessage(said, id=reply.id, tool_calls=calls, usage_metadata=usage, response_metadata=metadata)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for message in self._chunks(*self._reply(messages, kwargs)):
            yield ChatGenerationChunk(message=message)

    def _chunks(self, reply, calls, metadata):
        first, *rest = [""] if calls else [f"{word} " for word in reply.text.split()]
        usage = _usage(reply.input, 0, reply.cached) if reply.reports_usage else None
        yield AIMessageChunk(first, id=reply.id, usage_metadata=usage)
        if reply.stall:
            reply.stall()
        if reply.cut:
            raise ConnectionError("the stream broke")
        yield from (AIMessageChunk(word) for word in rest)
        for index, call in enumerate(calls):
            yield AIMessageChunk("", tool_call_chunks=[{**call, "args": "", "index": index}])
            yield AIMessageChunk("", tool_call_chunks=[{"args": json.dumps(call["args"]), "index": index}])
        usage = _usage(0, reply.output) if reply.reports_usage else None
        yield AIMessageChunk("", usage_metadata=usage, response_metadata=metadata)


class TextOther(BaseLLM):
    """It reports usage for a whole request, and none in a stream."""

    server: Any
    model: str = "other-text"

    @property
    def _llm_type(self):
        return "other"

    def _generate(self, prompts, stop=None, run_manager=None, **kwargs):
        reply = _ask(self.server, {"model": self.model, "prompt": prompts})
        usage = {"prompt_tokens": reply.input, "completion_tokens": reply.output}
        return LLMResult(
            generations=[[Generation(text=reply.text)] for _ in prompts], llm_output={"token_usage": usage}
        )

    def _stream(self, prompt, stop=None, run_manager=None, **kwargs):
        for word in _ask(self.server, {"model": self.model, "prompt": prompt}).text.split():
            yield GenerationChunk(text=word)


@cache
def _tls():
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's certificates for each client is slow.


def openai_options(**options):
    clients = {
        "http_client": openai.DefaultHttpxClient(verify=_tls()),
        "http_async_client": openai.DefaultAsyncHttpxClient(verify=_tls()),
    }
    return _COMMON | clients | options


def gpt(provider=None, model="gpt-4o", **options):
    return ChatOpenAI(model=model, **openai_options(**options))


def responses(provider=None, **options):
    return gpt(use_responses_api=True, **options)


def claude(provider=None, **options):
    return ChatAnthropic(model=CLAUDE, **_COMMON | options)


def other(provider, **options):
    return ChatOther(server=provider, **options)


def mini():
    return gpt(model="gpt-4o-mini")


each_model = pytest.mark.parametrize("make", [gpt, responses, claude, other])
seen_or_not = pytest.mark.parametrize("make", [gpt, other])
