"""The real OpenAI client and LangChain over a transport in memory, with the trace and metric SDKs on."""

import json
import sys
from pathlib import Path

import httpx2
import openai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import scripted_formats
from scripted_provider import Reply

QUESTION = [{"role": "user", "content": "Where is my order?"}]
HISTORY = [{"role": role, "content": "some words " * 100} for role in ("user", "assistant") * 100]
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
ROUNDS = 5


class SpanCounter(SpanProcessor):
    ended = 0

    def on_end(self, span):
        self.ended += 1


def start_sdk():
    provider, counter = TracerProvider(), SpanCounter()
    provider.add_span_processor(counter)
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    return counter


def _reply(text="It is on its way.", tools=(), serial=0):
    calls = [(name, {"query": "order"}) for name in tools]
    ids = [f"call-{serial}-{name}" for name in tools]
    return Reply(text, calls, 100, 20, id="reply", model="gpt-4o-2024-08-06", call_ids=ids)


class Workloads:
    def __init__(self):
        events = scripted_formats.chat_events(_reply("word " * 500), {"stream_options": {"include_usage": True}})
        self._events = [f"data: {e if e == '[DONE]' else json.dumps(e)}\n\n".encode() for e in events if e]
        self._served = 0
        http = httpx2.Client(transport=httpx2.MockTransport(self._answer))
        self._create = openai.OpenAI(api_key="unused", http_client=http).chat.completions.create
        self._agent = create_agent(ChatOpenAI(model="gpt-4o", api_key="unused", http_client=http), [search, fetch])

    def _answer(self, request):
        body = json.loads(request.content)
        self._served += 1
        if body.get("stream"):
            return httpx2.Response(200, content=iter(self._events), headers={"content-type": "text/event-stream"})
        offered = [tool["function"]["name"] for tool in body.get("tools", ())]
        wanted = offered if offered and sum(m["role"] == "assistant" for m in body["messages"]) < ROUNDS else ()
        return httpx2.Response(200, json=scripted_formats.chat(_reply(tools=wanted, serial=self._served)))

    def chat(self):
        self._create(model="gpt-4o", messages=QUESTION)

    def long_history(self):
        self._create(model="gpt-4o", messages=HISTORY)

    def long_stream(self):
        for _ in self._create(model="gpt-4o", messages=QUESTION, stream=True, stream_options={"include_usage": True}):
            pass

    def agent(self):
        self._agent.invoke({"messages": QUESTION})

    def abandoned_stream(self):
        next(self._create(model="gpt-4o", messages=QUESTION, stream=True))

    def unanswered_loop(self):
        self._create(model="gpt-4o", messages=QUESTION, tools=TOOLS)


def search(query: str) -> str:
    """Search the orders."""
    return "found"


def fetch(query: str) -> str:
    """Fetch an order."""
    return "fetched"
