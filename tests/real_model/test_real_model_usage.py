"""Traced tokens against llama-server's own counters."""

import asyncio

import anthropic
import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

SAID = [{"role": "user", "content": "Name three rivers, and say which is the longest."}]


def chat(llama, stream):
    return openai.OpenAI(**llama.options).chat.completions.create(
        model="local", messages=SAID, max_tokens=6, stream=stream
    )


def async_chat(llama, stream):
    async def main():
        async with openai.AsyncOpenAI(**llama.options) as client:
            reply = await client.chat.completions.create(model="local", messages=SAID, max_tokens=6, stream=stream)
            return [chunk async for chunk in reply] if stream else reply

    return asyncio.run(main())


def responses(llama, stream):
    return openai.OpenAI(**llama.options).responses.create(
        model="local", input=SAID, max_output_tokens=6, stream=stream
    )


def messages(llama, stream):
    return anthropic.Anthropic(**llama.options | {"base_url": llama.url}).messages.create(
        model="local", messages=SAID, max_tokens=6, stream=stream
    )


def langchain_chat(llama, stream):
    model = ChatOpenAI(model="local", max_tokens=6, **llama.options)
    return model.stream(SAID) if stream else model.invoke(SAID)


def langchain_responses(llama, stream):
    model = ChatOpenAI(model="local", max_tokens=6, use_responses_api=True, **llama.options)
    return model.stream(SAID) if stream else model.invoke(SAID)


def langchain_messages(llama, stream):
    model = ChatAnthropic(model="local", max_tokens=6, **llama.options | {"base_url": llama.url})
    return model.stream(SAID) if stream else model.invoke(SAID)


def over_http(llama, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    return f"{llama.url}/v1/chat/completions", {"model": "local", "messages": SAID, "max_tokens": 6, **options}


def by_requests(llama, stream):
    url, body = over_http(llama, stream)
    response = pytest.importorskip("requests").post(url, json=body, stream=stream)
    return response.iter_lines() if stream else response.json()


def by_aiohttp(llama, stream):
    url, body = over_http(llama, stream)

    async def main():
        async with pytest.importorskip("aiohttp").request("POST", url, json=body) as response:
            return [line async for line in response.content] if stream else await response.json()

    return asyncio.run(main())


def by_litellm(llama, stream, provider="hosted_vllm"):
    """For this provider and Anthropic's it uses its own HTTP code, and for OpenAI's that client."""
    body = over_http(llama, stream)[1] | {"model": f"{provider}/local"}
    base = llama.url if provider == "anthropic" else f"{llama.url}/v1"
    return pytest.importorskip("litellm").completion(**body, api_base=base, api_key="none")


def litellm_openai(llama, stream):
    return by_litellm(llama, stream, "openai")


def litellm_anthropic(llama, stream):
    return by_litellm(llama, stream, "anthropic")


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    "call",
    [
        chat,
        async_chat,
        responses,
        messages,
        langchain_chat,
        langchain_responses,
        langchain_messages,
        by_requests,
        by_aiohttp,
        by_litellm,
        litellm_openai,
        litellm_anthropic,
    ],
)
def test_traced_tokens_equal_the_servers_counters(llama, traces, call, stream):
    before = llama.counters()
    reply = call(llama, stream)
    assert list(reply) if stream else reply
    processed, written = (now - then for now, then in zip(llama.counters(), before, strict=True))
    span = traces.one("model_call")
    cached = span.get("gen_ai.usage.cache_read.input_tokens") or 0  # The server's counter leaves these out.
    assert (span["usage.source"], span.tokens) == ("provider", (processed + cached, written))
    assert written > 0
