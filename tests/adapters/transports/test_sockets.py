"""Realtime sessions, and Responses over a websocket."""

import json
import socket
import threading
from contextlib import suppress

import pytest
import scripted_formats as formats
from calling import client_of, done, entered
from scripted_provider import Reply

import spanledger
from spanledger import Budget, BudgetExhausted

server_module = pytest.importorskip("websockets.sync.server")
sync_or_async = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])

# 400 text, 500 audio, 100 cached text and 400 cached audio tokens in, and 100 text and 250 audio out.
USAGE = {
    "input_tokens": 1400,
    "output_tokens": 350,
    "input_token_details": {
        "text_tokens": 500,
        "audio_tokens": 900,
        "cached_tokens": 500,
        "cached_tokens_details": {"text_tokens": 100, "audio_tokens": 400},
    },
    "output_token_details": {"text_tokens": 100, "audio_tokens": 250},
}
COST = (400 * 4 + 500 * 32 + 100 * 0.4 + 400 * 0.4 + 100 * 16 + 250 * 64) / 1e6


def spoken(number, **more):
    response = {"id": f"resp_{number}", "status": "completed", "output": [], "usage": USAGE, **more}
    return [
        {"type": "response.created", "response": {"id": response["id"], "status": "in_progress"}},
        {"type": "response.output_audio.delta", "response_id": response["id"], "delta": "AAAA"},
        {"type": "response.done", "response": response},
    ]


class Server:
    """Answers each `response.create`, and each piece of audio, with what `script` gives for its number."""

    def __init__(self):
        self.script, self.answered = spoken, 0
        self._server = server_module.serve(self._talk, "127.0.0.1", 0)
        self.port = self._server.socket.getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}/v1"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _talk(self, connection):
        with suppress(Exception):  # A client may hang up at any time.
            for message in connection:
                if json.loads(message)["type"] in ("response.create", "input_audio_buffer.append"):
                    self.answered += 1
                    for event in self.script(self.answered):
                        connection.send(json.dumps(event))


@pytest.fixture
def server():
    running = Server()
    yield running
    running._server.shutdown()


def connect(server, is_async=False, api="realtime"):
    client = client_of("openai", is_async, api_key="unused", websocket_base_url=server.url)
    if not hasattr(getattr(client, api, None), "connect"):
        pytest.skip("this release of the client has no such socket")
    return entered(getattr(client, api).connect(**({"model": "gpt-realtime"} if api == "realtime" else {})))


async def reply(connection):
    while not (event := await done(connection.recv())).type.endswith(("response.done", "response.completed", "error")):
        pass
    return event


async def ask(connection, **options):
    await done(connection.response.create(**options))
    return await reply(connection)


@sync_or_async
async def test_a_realtime_session_is_a_turn_with_a_priced_call_for_each_response(is_async, server, traces):
    async with connect(server, is_async) as connection:
        await ask(connection)
        await ask(connection)
    turn = traces.one("turn")
    assert traces.outline() == ["invoke_agent realtime", *["  chat gpt-realtime"] * 2]
    assert (turn.tokens, turn["total.cost_usd"], turn["total.exact"]) == ((2800, 700), pytest.approx(2 * COST), True)


@sync_or_async
async def test_a_budget_refuses_the_next_response(is_async, server, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    async with connect(server, is_async) as connection:
        await ask(connection)
        await ask(connection)
        with pytest.raises(BudgetExhausted):
            await ask(connection)
    assert (server.answered, traces.one("turn")["failure.reason"]) == (2, "budget_exhausted")


@sync_or_async
async def test_responses_that_the_server_begins_are_counted_and_then_audio_is_refused(is_async, server, traces):
    with spanledger.turn(budget=Budget(cost_usd=1.5 * COST, action="stop")) as turn:
        async with connect(server, is_async) as connection:
            for _ in range(2):
                await done(connection.input_audio_buffer.append(audio="AAAA"))
                await reply(connection)
            with pytest.raises(BudgetExhausted):
                await done(connection.input_audio_buffer.append(audio="AAAA"))
    assert (server.answered, turn.report.usage.cost_usd, turn.report.reason) == (
        2,
        pytest.approx(2 * COST),
        "budget_exhausted",
    )


async def test_a_function_call_and_its_answer_are_a_round(server, traces):
    call = {"type": "function_call", "call_id": "call-1", "name": "search", "arguments": "{}"}
    server.script = lambda number: spoken(number, output=[call] * (number == 1))
    async with connect(server) as connection:
        await ask(connection)
        connection.conversation.item.create(item={"type": "function_call_output", "call_id": "call-1", "output": "x"})
        await ask(connection)
    said = "  chat gpt-realtime"
    assert traces.outline() == ["invoke_agent realtime", said, "  tool_round", "    execute_tool search", said]


async def test_the_inputs_transcription_is_charged_at_its_own_models_price(server, traces):
    settings = {"type": "session.updated", "session": {"audio": {"input": {"transcription": {"model": "whisper-1"}}}}}
    heard = {
        "type": "conversation.item.input_audio_transcription.completed",
        "usage": {"type": "duration", "seconds": 30},
    }
    server.script = lambda number: [settings, heard, *spoken(number)]
    async with connect(server) as connection:
        await ask(connection)
    assert (traces.named("transcription whisper-1")["cost_usd"], traces.one("turn")["total.exact"]) == (0.003, True)


@pytest.mark.parametrize(
    ("events", "outcome", "source"),
    [
        (spoken(1, status="incomplete", status_details={"reason": "max_output_tokens"}), "incomplete", "provider"),
        (spoken(1, status="cancelled", status_details={"reason": "turn_detected"}), "cancelled", "provider"),
        ([{"type": "error", "error": {"code": "conversation_already_has_active_response"}}], "failed", "none"),
        (spoken(1)[:2], "cancelled", "estimated"),
    ],
)
async def test_a_response_that_does_not_finish_leaves_the_session_unfinished(events, outcome, source, server, traces):
    server.script = lambda number: events
    async with connect(server) as connection:
        connection.response.create()
        for _ in events:
            connection.recv()
    assert (traces.one("turn")["outcome"], traces.one("model_call")["usage.source"]) == (outcome, source)


@sync_or_async
async def test_responses_over_a_socket_belong_to_the_turn_that_asks(is_async, server, traces):
    server.script = lambda n: filter(
        None, formats.response_events(Reply(id=f"r{n}", model="gpt-4o", input=n, output=7, call_ids=[]), {})
    )
    async with connect(server, is_async, "responses") as connection:
        for name in ("first", "second"):
            with spanledger.turn(name, budget=Budget(model_calls=1, action="stop")):
                await ask(connection, model="gpt-4o", input="Hello")
        with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(model_calls=0, action="stop")):
            await ask(connection, model="gpt-4o", input="Hello")
    assert [turn.tokens for turn in traces.of("turn")] == [(1, 7), (2, 7), (0, 0)]
    assert server.answered == 2


@pytest.mark.integration
async def test_aiohttps_socket_is_followed_too(server, traces):
    async with (
        pytest.importorskip("aiohttp").ClientSession() as session,
        session.ws_connect(f"{server.url}/realtime?model=gpt-realtime") as connection,
    ):
        await connection.send_json({"type": "response.create"})
        async for message in connection:
            if message.json()["type"] == "response.done":
                break
    assert (traces.one("turn")["outcome"], traces.one("turn")["total.cost_usd"]) == ("completed", pytest.approx(COST))


@pytest.mark.parametrize(("host", "sources"), [("chat.test", []), ("generativelanguage.googleapis.com", ["unmetered"])])
def test_any_other_socket_is_left_alone_and_flagged_only_on_a_models_host(host, sources, server, traces):
    client = pytest.importorskip("websockets.sync.client")
    with client.connect(
        f"ws://{host}/realtime", sock=socket.create_connection(("127.0.0.1", server.port))
    ) as connection:
        connection.send('{"type": "response.create"}')
        assert [connection.recv() for _ in range(3)] == list(map(json.dumps, spoken(1)))
        assert "recv" not in vars(connection)
    assert [span["usage.source"] for span in traces.spans] == sources
