"""Lets one test body send any wire format through any HTTP library, as a client that we have never heard of would."""

import gzip
import json as jsonlib
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import pytest
from calling import CLAUDE, QUESTION, SCHEMA, tls

NOVA, BEDROCK_CLAUDE = "us.amazon.nova-pro-v1:0", "us.anthropic.claude-haiku-4-5-20251001-v1:0"
TIMEOUT_S = 60  # A busy machine can stall a test for longer than httpx's default of 5 seconds.


class Wire:
    """OpenAI's chat. `body` takes the ids and names of the tool calls of each round so far."""

    model, route = "gpt-4o", "/v1/chat/completions"

    def path(self, stream=False, model=None):
        return self.route

    def body(self, stream=False, model=None, tools=(), rounds=(), question=QUESTION):
        messages = [self.question(question), *(message for calls in rounds for message in self.round(calls))]
        return {**self.options(model or self.model, stream), **self.prompt(messages, list(map(self.tool, tools)))}

    def options(self, model, stream):
        return {"model": model, "stream": stream, **({"stream_options": {"include_usage": True}} if stream else {})}

    def prompt(self, messages, tools):
        return {"messages": messages, "tools": tools}

    def question(self, words):
        return {"role": "user", "content": words}

    def tool(self, name):
        return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}

    def round(self, calls):
        asked = [{"id": id_, "function": {"name": name, "arguments": "{}"}} for id_, name in calls]
        answers = [{"role": "tool", "tool_call_id": id_, "content": "a private result"} for id_, _ in calls]
        return [{"role": "assistant", "tool_calls": asked}, *answers]


class ResponsesWire(Wire):
    route = "/v1/responses"

    def prompt(self, messages, tools):
        return {"input": messages, "tools": tools}

    def round(self, calls):
        asked = [{"type": "function_call", "call_id": id_, "name": name} for id_, name in calls]
        return asked + [
            {"type": "function_call_output", "call_id": id_, "output": "a private result"} for id_, _ in calls
        ]


class MessagesWire(Wire):
    model, route = CLAUDE, "/v1/messages"

    def options(self, model, stream):
        return {"model": model, "stream": stream, "max_tokens": 500}

    def round(self, calls):
        asked = [{"type": "tool_use", "id": id_, "name": name, "input": {}} for id_, name in calls]
        answers = [{"type": "tool_result", "tool_use_id": id_, "content": "a private result"} for id_, _ in calls]
        return [{"role": "assistant", "content": asked}, {"role": "user", "content": answers}]


class GeminiWire(Wire):
    model = "gemini-2.5-flash"

    def path(self, stream=False, model=None):
        return f"/v1/models/{model or self.model}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def options(self, model, stream):
        return {}

    def prompt(self, messages, tools):
        return {"contents": messages, "tools": [{"functionDeclarations": tools}] if tools else []}

    def question(self, words):
        return {"role": "user", "parts": [{"text": words}]}

    def tool(self, name):
        return {"name": name, "parameters": SCHEMA}

    def round(self, calls):
        asked = [{"functionCall": {"name": name, "args": {}}} for _, name in calls]
        answers = [
            {"functionResponse": {"name": name, "response": {"result": "a private result"}}} for _, name in calls
        ]
        return [{"role": "model", "parts": asked}, {"role": "user", "parts": answers}]


class InteractionsWire(ResponsesWire):
    model, route = "gemini-2.5-flash", "/v1/interactions"

    def options(self, model, stream):
        return {"model": model, "stream": stream}

    def round(self, calls):
        asked = [{"type": "function_call", "id": id_, "name": name} for id_, name in calls]
        return asked + [{"type": "function_result", "call_id": id_, "result": "a private result"} for id_, _ in calls]


class ConverseWire(Wire):
    model = NOVA

    def path(self, stream=False, model=None):
        return f"/model/{(model or self.model).replace(':', '%3A')}/converse{'-stream' * stream}"

    def options(self, model, stream):
        return {}

    def prompt(self, messages, tools):
        return {"messages": messages, **({"toolConfig": {"tools": tools}} if tools else {})}

    def question(self, words):
        return {"role": "user", "content": [{"text": words}]}

    def tool(self, name):
        return {"toolSpec": {"name": name, "inputSchema": {"json": SCHEMA}}}

    def round(self, calls):
        asked = [{"toolUse": {"toolUseId": id_, "name": name, "input": {}}} for id_, name in calls]
        answers = [{"toolResult": {"toolUseId": id_, "content": [{"text": "a private result"}]}} for id_, _ in calls]
        return [{"role": "assistant", "content": asked}, {"role": "user", "content": answers}]


class InvokeWire(MessagesWire):
    model = BEDROCK_CLAUDE

    def path(self, stream=False, model=None):
        return f"/model/{(model or self.model).replace(':', '%3A')}/invoke{'-with-response-stream' * stream}"

    def options(self, model, stream):
        return {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 500}


class OllamaWire(Wire):
    model, route = "llama3.1", "/api/chat"

    def options(self, model, stream):
        return {"model": model, "stream": stream}

    def round(self, calls):
        asked = [{"function": {"name": name, "arguments": {}}} for _, name in calls]
        return [
            {"role": "assistant", "tool_calls": asked},
            *({"role": "tool", "content": "a private result"} for _ in calls),
        ]


WIRES = [
    kind()
    for kind in (Wire, ResponsesWire, MessagesWire, GeminiWire, InteractionsWire, ConverseWire, InvokeWire, OllamaWire)
]


async def _relayed(chunks):
    for chunk in chunks:
        yield chunk


@asynccontextmanager
async def _httpx(module, method, url, stream, **options):
    with module.Client(verify=tls(), timeout=TIMEOUT_S) as client:
        response = client.send(client.build_request(method, url, **options), stream=stream)
        with closing(response):
            yield response.status_code, _relayed(response.iter_bytes())


@asynccontextmanager
async def _httpx_async(module, method, url, stream, **options):
    async with module.AsyncClient(verify=tls(), timeout=TIMEOUT_S) as client:
        response = await client.send(client.build_request(method, url, **options), stream=stream)
        try:
            yield response.status_code, response.aiter_bytes()
        finally:
            await response.aclose()


@asynccontextmanager
async def _requests(module, method, url, stream, **options):
    with module.request(method, url, stream=stream, **options) as response:
        yield response.status_code, _relayed(response.iter_content(None if stream else 1 << 20))


@asynccontextmanager
async def _aiohttp(module, method, url, stream, **options):
    async with module.ClientSession() as session, session.request(method, url, **options) as response:
        yield response.status, response.content.iter_any() if stream else _relayed([await response.read()])


def _encoded(json=None, headers=None, data=None, files=None):
    """The body and the headers of a request, for a library that takes neither JSON nor a form."""
    if files:
        body, content_type = pytest.importorskip("urllib3").encode_multipart_formdata({**data, **files})
        return body, {"content-type": content_type}
    if json is None:
        return None, headers or {}
    return jsonlib.dumps(json).encode(), {"content-type": "application/json", **(headers or {})}


def _read_as_it_arrives(response):
    if response.headers.get("content-encoding") == "gzip":
        return _relayed([gzip.decompress(response.read())])
    return _relayed(iter(response.read1, b""))


@asynccontextmanager
async def _http_client(module, method, url, stream, timeout=TIMEOUT_S, **options):
    address = urlsplit(url)
    with closing(module.HTTPConnection(address.netloc, timeout=timeout)) as connection:
        connection.request(method, url.partition(address.netloc)[2], *_encoded(**options))
        response = connection.getresponse()
        yield response.status, _read_as_it_arrives(response)


@asynccontextmanager
async def _urllib(module, method, url, stream, timeout=TIMEOUT_S, **options):
    try:
        response = module.urlopen(module.Request(url, *_encoded(**options), method=method), timeout=timeout)
    except module.HTTPError as error:
        response = error
    with response:
        yield response.status, _read_as_it_arrives(response)


@asynccontextmanager
async def _urllib3(module, method, url, stream, timeout=TIMEOUT_S, **options):
    body, headers = _encoded(**options)
    with module.PoolManager(retries=False, timeout=timeout) as pools:
        response = pools.request(method, url, body=body, headers=headers, preload_content=not stream)
        with closing(response):
            yield response.status, _relayed(response.stream() if stream else [response.data])


class Sender:
    def __init__(self, package, opener, is_async, marks=(), library=None):
        self.package = package
        self.library = library or package.rstrip("2")
        self._opener = opener
        self.is_async = is_async
        self.marks = marks
        self.name = package + "-async" * (opener is _httpx_async)

    def open(self, url, stream=False, method="POST", **options):
        """Gives the status, and an async iterator of the body's bytes."""
        return self._opener(pytest.importorskip(self.package), method, url, stream, **options)

    async def send(self, url, stream=False, **options):
        async with self.open(url, stream, **options) as (status, chunks):
            return status, b"".join([chunk async for chunk in chunks])

    def ask(self, provider, wire, stream=False, **options):
        path = wire.path(stream, options.get("model"))
        return self.send(provider.url + path, stream, json=wire.body(stream, **options))


SENDERS = [
    *(Sender(package, _httpx, False) for package in ("httpx", "httpx2")),
    *(Sender(package, _httpx_async, True) for package in ("httpx", "httpx2")),
    Sender("requests", _requests, False),
    Sender("aiohttp", _aiohttp, True, marks=pytest.mark.integration),
    Sender("http.client", _http_client, False, library="http_client"),
    Sender("urllib.request", _urllib, False, library="http_client"),
    Sender("urllib3", _urllib3, False, library="http_client"),
]

each_sender = pytest.mark.parametrize(
    "sender",
    [pytest.param(sender, id=sender.name, marks=sender.marks) for sender in SENDERS],
)
each_wire = pytest.mark.parametrize("wire", WIRES, ids=lambda wire: type(wire).__name__)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def asked_for(reply):
    """The ids and names of the tool calls in a reply on the provider's bill."""
    return [(id_, name) for id_, (name, _) in zip(reply.call_ids, reply.tools, strict=True)]


AWS = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused", "region_name": "us-east-1"}


def bedrock(provider, service="bedrock-runtime", tries=1):
    config = pytest.importorskip("botocore.config").Config(retries={"total_max_attempts": tries, "mode": "standard"})
    return pytest.importorskip("boto3").client(service, endpoint_url=provider.url, config=config, **AWS)


def bedrock_async(provider):
    session = pytest.importorskip("aiobotocore.session").get_session()
    return session.create_client("bedrock-runtime", endpoint_url=provider.url, **AWS)


def gemini(provider, **options):
    options = {"base_url": provider.url, "client_args": {"verify": tls()}, **options}
    return pytest.importorskip("google.genai").Client(api_key="unused", http_options=options)
