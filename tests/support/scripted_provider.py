"""A model provider on loopback that says what a script tells it to, and keeps its own bill.

It speaks the text formats of OpenAI, Anthropic, Gemini, Bedrock and Ollama. The examples use it so that they need no
key, and the tests hold traces against its bill.
"""

import json
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from urllib.parse import unquote

from loopback_server import LoopbackServer
from scripted_other_formats import CONTENT_TYPES, FORMATS

SNAPSHOTS = {"gpt-4o": "gpt-4o-2024-08-06", "gpt-4o-mini": "gpt-4o-mini-2024-07-18"}
ERROR_TEXT = "the provider's own words"
_ANSWER = re.compile("'(function_call_output|tool_result|function_result|functionResponse|toolResult)'")


@dataclass
class Reply:
    """One step of a script. The provider fills in what is left as `None`."""

    text: str = "Here is the answer."
    tools: list = field(default_factory=list)  # names, or (name, arguments) pairs
    input: int | None = None  # cached tokens included
    output: int | None = None
    cached: int = 0
    truncated: bool = False
    reports_usage: bool = True
    status: int = 200  # anything else is an error, and is not billed
    error: str = ERROR_TEXT
    headers: dict = field(default_factory=dict)
    extra: dict = field(default_factory=dict)  # top-level fields to add to the response, or to replace
    wait: Callable[[], object] | None = None  # called once the reply is billed, before it is sent
    stall: Callable[[], object] | None = None  # called in a stream, after its first words
    cut: bool = False  # drop the connection after the first words
    body: dict | bytes | None = None  # sent in place of the reply, on any route
    id: str | None = None
    model: str | None = None
    call_ids: list | None = None
    billed_at: float | None = None


@dataclass
class Asked:
    """A request, as a script sees it."""

    path: str
    headers: dict
    body: dict
    earlier: "Asked | None" = None  # the request that this one continues, when the server holds the history

    @property
    def model(self):
        in_path = re.search(r"/model/([^/]+)/|/models/([^/:]+):", self.path)
        return unquote(in_path[in_path.lastindex]) if in_path else self.body.get("model")

    @property
    def streams(self):
        by_path = re.search("stream=true|[-:]stream", self.path)
        return bool(by_path or self.body.get("stream", "/api/chat" in self.path))

    @property
    def messages(self):
        given = next(filter(None, map(self.body.get, ("messages", "input", "prompt", "contents"))), [])
        given = given if isinstance(given, list) else [given]
        return [item if isinstance(item, dict) else {"role": "user", "content": item} for item in given]

    @property
    def question(self):
        """The first thing that the user said."""
        content = next((m.get("content", m.get("parts")) for m in self.messages if m.get("role") == "user"), "")
        return content if isinstance(content, str) else json.dumps(content)

    @property
    def tools(self):
        if self.earlier and "thread" in self.body and "tools" not in self.body:
            return self.earlier.tools
        offered = self.body.get("toolConfig", self.body).get("tools") or self.body.get("tools") or []
        offered = [member for tool in offered for member in tool.get("functionDeclarations", [tool])]
        return [tool.get("function", tool.get("toolSpec", tool)).get("name") for tool in offered]

    @property
    def rounds(self):
        """How many rounds of tool calls the history answers."""
        answers = [m.get("role") == "tool" or _ANSWER.search(str(m)) is not None for m in self.messages]
        earlier = self.earlier.rounds if self.earlier else 0
        return earlier + sum(now and not before for before, now in pairwise([False, *answers]))


def agent_script(rounds=1, fan=1):
    """Asks for `fan` of the offered tools in each of `rounds` rounds, then answers."""

    def script(asked):
        if asked.tools and asked.rounds < rounds:
            return Reply(tools=[asked.tools[n % len(asked.tools)] for n in range(fan)])
        return Reply()

    return script


class ScriptedProvider(LoopbackServer, HTTPServer):
    """Use it in a `with` block. Replies given to `play` come first, and then those of `script`."""

    request_queue_size = 1024

    def __init__(self, script=lambda asked: Reply()):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.requests: list[Asked] = []
        self.bill: list[Reply] = []
        self._queue: deque[Reply] = deque()
        self._answered: dict[str, Asked] = {}
        self._lock = threading.Lock()

    @property
    def environment(self):
        """The settings that send both clients here."""
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "scripted-key",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "scripted-key",
        }

    def play(self, *replies):
        self._queue += replies

    def answer(self, asked):
        with self._lock:
            self.requests.append(asked)
            serial = len(self.requests)
            previous = asked.body.get("previous_response_id") or asked.body.get("thread", {}).get("previous_message_id")
            asked.earlier = self._answered.get(previous)
            reply = self._queue.popleft() if self._queue else self.script(asked)
            if reply.status != 200:
                return reply, serial
            model = asked.model or "gpt-4o"
            written = 0 if "embeddings" in asked.path else len(reply.text.split()) + 15 * len(reply.tools)
            reply = replace(
                reply,
                billed_at=time.time(),
                id=reply.id or f"reply-{serial}",
                model=reply.model or SNAPSHOTS.get(model, model),
                input=len(json.dumps(asked.messages)) // 4 + reply.cached if reply.input is None else reply.input,
                output=written if reply.output is None else reply.output,
                tools=[(tool, {"query": "anything"}) if isinstance(tool, str) else tool for tool in reply.tools],
                call_ids=reply.call_ids or [f"call-{serial}-{n}" for n in range(len(reply.tools))],
            )
            self._answered[reply.id] = asked
            if asked.model or "deployments" in asked.path:  # Looking at a stored response is free.
                self.bill.append(reply)
            return reply, serial


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # A client may hang up at any time.
            super().handle()

    def log_message(self, *args):
        pass

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(data) if data.startswith(b"{") else {}
        asked = Asked(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        reply, serial = self.server.answer(asked)
        if reply.wait:
            reply.wait()
        self.send_response(reply.status)
        ids = dict.fromkeys(("x-request-id", "request-id"), f"request-{serial}")
        for name, value in {**ids, "retry-after-ms": "1", **reply.headers}.items():
            self.send_header(name, value)
        if reply.status != 200:
            self._send({"type": "error", "error": {"type": "scripted_error", "message": reply.error}})
            return
        if reply.body is not None:
            self._send(reply.body)
            return
        whole, events, frame = next(format_ for route, format_ in FORMATS.items() if route in self.path)
        if asked.streams:
            self._stream(events(reply, asked.body), frame, reply)
        else:
            self._send(whole(reply))

    do_GET = do_POST

    def _send(self, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events, frame, reply):
        self.send_header("content-type", CONTENT_TYPES[frame])
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in events:
            if event is None and reply.cut:
                self.close_connection = True
                return
            if event is None and reply.stall:
                reply.stall()
            elif event is not None:
                data = frame(event)
                self.wfile.write(f"{len(data):x}\r\n".encode() + data + b"\r\n")
        self.wfile.write(b"0\r\n\r\n")
