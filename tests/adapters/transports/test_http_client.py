"""The many ways in which apps send and read with `http.client`."""

import gc
import gzip
import http.client
import io
import json
import socket
import threading
import zlib
from contextlib import closing

import canned
import pytest
from scripted_provider import Reply
from sending import TIMEOUT_S, MessagesWire, Wire
from wire_servers import recording_server, refusing_port

import spanledger
from spanledger import Budget, BudgetExhausted, UsageMissing
from spanledger._operations import stalls

CHAT = Wire()
BODY = json.dumps(CHAT.body()).encode()
STREAM_BODY = json.dumps(CHAT.body(True)).encode()
LENGTH = {"Content-Length": str(len(BODY))}
NO_CALLS = Budget(model_calls=0, action="stop")


def connect(server):
    return http.client.HTTPConnection("127.0.0.1", server.server_address[1], timeout=TIMEOUT_S)


@pytest.fixture
def connection(provider):
    with closing(connect(provider)) as opened:
        yield opened


def start(connection, headers=LENGTH, body=None):
    connection.putrequest("POST", CHAT.route)
    for name, value in headers.items():
        connection.putheader(name, value)
    connection.endheaders(body)


def in_pieces(connection):
    start(connection)
    buffer = bytearray(10)
    source = io.BytesIO(BODY)
    for count in iter(lambda: source.readinto(buffer), 0):
        connection.send(memoryview(buffer)[:count])


def chunked_by_hand(connection):
    start(connection, {"Transfer-Encoding": "chunked"})
    connection.send(b"%x;note=1\r\n" % len(BODY))
    connection.send(BODY)
    connection.send(b"\r\n0\r\n\r\n")


def headers_then(body):
    def send(connection):
        start(connection)
        connection.send(body())

    return send


def by_request(body, headers=()):
    return lambda connection: connection.request("POST", CHAT.route, body(), dict(headers))


WAYS_TO_SEND = {
    "bytes": by_request(lambda: BODY),
    "text": by_request(BODY.decode),
    "memoryview": by_request(lambda: memoryview(BODY)),
    "file": by_request(lambda: io.BytesIO(BODY), LENGTH),
    "text file": by_request(lambda: io.StringIO(BODY.decode()), LENGTH),
    "chunked file": by_request(lambda: io.BytesIO(BODY)),
    "chunked iterator": by_request(lambda: iter([BODY[:9], b"", BODY[9:]])),
    "keywords": lambda connection: connection.request(method="POST", url=CHAT.route, body=BODY),
    "with the headers": lambda connection: start(connection, body=BODY),
    "after the headers": headers_then(lambda: BODY),
    "file after the headers": headers_then(lambda: io.BytesIO(BODY)),
    "list after the headers": headers_then(lambda: [BODY[:9], BODY[9:]]),
    "reused buffer": in_pieces,
    "chunked by hand": chunked_by_hand,
}
each_way_to_send = pytest.mark.parametrize("send", WAYS_TO_SEND.values(), ids=WAYS_TO_SEND)


@each_way_to_send
def test_each_way_to_send_is_counted_and_writes_the_same_bytes(send, traces):
    with recording_server() as server:
        for _ in ("traced", "untraced"):
            with closing(connect(server)) as connection:
                send(connection)
                assert json.load(connection.getresponse()) == canned.chat()
            spanledger.uninstrument()
    span = traces.one("model_call")
    assert (span["outcome"], span["gen_ai.request.model"], span.tokens) == ("completed", "gpt-4o", (1000, 100))
    assert server.received[0] == server.received[1]


@each_way_to_send
def test_a_refusal_sends_nothing_and_leaves_the_connection_fit_for_the_next_call(send, traces):
    with recording_server() as server, closing(connect(server)) as connection:
        with pytest.raises(BudgetExhausted), spanledger.turn(budget=NO_CALLS):
            send(connection)
        for _ in range(2):
            send(connection)
            connection.getresponse().read()
        with pytest.raises(BudgetExhausted), spanledger.turn(budget=NO_CALLS):
            send(connection)
        send(connection)
        connection.getresponse().read()
    (received,) = server.received
    assert received == received[: len(received) // 3] * 3
    assert [span["outcome"] for span in traces.of("model_call")].count("completed") == 3


def test_a_refused_request_makes_no_connection(traces):
    with refusing_port() as port, pytest.raises(BudgetExhausted), spanledger.turn(budget=NO_CALLS):
        http.client.HTTPConnection("127.0.0.1", port).request("POST", CHAT.route, BODY)


def test_a_route_that_only_its_body_confirms_is_counted_when_that_is_a_file(connection, provider, traces):
    body = json.dumps(MessagesWire().body()).encode()
    connection.request("POST", MessagesWire.route, io.BytesIO(body), {"Content-Length": len(body)})
    connection.getresponse().read()
    assert traces.one("model_call").tokens == (provider.bill[0].input, provider.bill[0].output)


def test_an_apps_own_route_that_looks_like_a_models_is_left_alone(traces):
    with recording_server() as server, closing(connect(server)) as connection:
        connection.request("POST", "/api/chat", b'{"text": "Hi"}')
        response = connection.getresponse()
        assert type(response.fp) is io.BufferedReader
        assert json.load(response) == canned.chat()
    assert traces.spans == []


def test_a_body_that_is_written_to_the_socket_itself_follows_the_headers(connection, provider, traces):
    start(connection)
    connection.sock.send(BODY)
    connection.getresponse().read()
    assert (provider.requests[0].body, type(connection.sock)) == (CHAT.body(), socket.socket)
    traces.check_bill(provider)


def test_a_client_that_waits_for_the_servers_go_ahead_gets_it(connection, provider, traces):
    start(connection, {**LENGTH, "Expect": "100-continue"})
    assert type(connection.sock) is socket.socket
    assert connection.sock.recv(100, socket.MSG_PEEK).startswith(b"HTTP/1.1 100")
    connection.send(BODY)
    connection.getresponse().read()
    traces.check_bill(provider)


def test_an_upload_of_unknown_length_is_not_delayed(traces):
    with recording_server() as server, closing(connect(server)) as connection:

        def live_audio():
            yield b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper-1\r\n'
            assert server.has_a_request.wait(TIMEOUT_S)
            yield b"--x--"

        connection.request("POST", "/v1/audio/transcriptions", live_audio())
        connection.getresponse().read()
    assert traces.one("model_call")["gen_ai.request.model"] == "whisper-1"


def test_a_request_that_is_given_up_half_way_is_no_call(connection, provider, traces):
    start(connection)
    connection.send(BODY[:5])
    connection.close()
    connection.request("POST", CHAT.route, BODY)
    connection.getresponse().read()
    assert len(provider.requests) == len(traces.spans) == 1


def test_a_request_that_is_under_way_survives_uninstrumenting(connection, provider, traces):
    connection.request("POST", CHAT.route, BODY)
    with closing(connect(provider)) as other:
        start(other)
        spanledger.uninstrument()
        other.send(BODY)
        assert other.getresponse().status == 200
    connection.getresponse().read()
    assert [span["outcome"] for span in traces.spans] == ["completed"]


def into_a_buffer(response):
    buffer = bytearray(7)
    return b"".join(buffer[:count] for count in iter(lambda: response.readinto(buffer), 0))


WAYS_TO_READ = {
    "read": lambda response: response.read(),
    "read some": lambda response: b"".join(iter(lambda: response.read(7), b"")),
    "read1": lambda response: b"".join(iter(response.read1, b"")),
    "readinto": into_a_buffer,
    "readline": lambda response: b"".join(iter(response.readline, b"")),
    "readlines": lambda response: b"".join(response.readlines()),
    "iteration": b"".join,
    "peek": lambda response: response.peek()[:1] + response.read(0) + response.read(),
    "text": lambda response: io.TextIOWrapper(response, "utf-8").read(),
}


@pytest.mark.parametrize("read", WAYS_TO_READ.values(), ids=WAYS_TO_READ)
@pytest.mark.parametrize("body", [BODY, STREAM_BODY], ids=["whole", "streamed"])
def test_each_way_to_read_counts_and_gives_the_same_bytes(read, body, connection, provider, traces):
    provider.script = lambda asked: Reply(id="same")
    connection.request("POST", CHAT.route, body)
    response = connection.getresponse()
    traced = read(response)
    assert type(response) is http.client.HTTPResponse
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)

    response.close()
    spanledger.uninstrument()
    connection.request("POST", CHAT.route, body)
    assert read(connection.getresponse()) == traced


@pytest.mark.parametrize("read", WAYS_TO_READ.values(), ids=WAYS_TO_READ)
def test_a_body_that_ends_with_its_connection_is_read(read, traces):
    answer = b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(canned.chat()).encode()
    with recording_server(answer, closes=True) as server, closing(connect(server)) as connection:
        connection.request("POST", CHAT.route, BODY)
        response = connection.getresponse()
        read(response)
        assert (traces.one("model_call")["outcome"], traces.one("model_call").tokens) == ("completed", (1000, 100))


def test_a_body_that_is_shorter_than_its_length_is_failed_and_estimated(traces):
    answer = b'HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"id":'
    with recording_server(answer, closes=True) as server, closing(connect(server)) as connection:
        connection.request("POST", CHAT.route, BODY)
        with pytest.raises(http.client.IncompleteRead):
            connection.getresponse().read()
    span = traces.one("model_call")
    assert (span["outcome"], span["usage.source"], span.facts.category) == ("failed", "estimated", "connection")


def zstd(data):
    return pytest.importorskip("zstandard").compress(data)


def brotli(data):
    return pytest.importorskip("brotli").compress(data)


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        pytest.param("zstd", zstd, marks=pytest.mark.integration),
        pytest.param("br", brotli, marks=pytest.mark.integration),
    ],
)
@pytest.mark.parametrize("is_damaged", [False, True], ids=["sound", "damaged"])
def test_a_compressed_body_reaches_the_app_as_it_is(encoding, compress, is_damaged, connection, provider, traces):
    sent = b"\xff" * 50 if is_damaged else compress(json.dumps(canned.chat()).encode())
    provider.play(Reply(body=sent, headers={"content-encoding": encoding}))
    connection.request("POST", CHAT.route, BODY)
    assert WAYS_TO_READ["read some"](connection.getresponse()) == sent
    assert traces.one("model_call")["usage.source"] == ("estimated" if is_damaged else "provider")


def test_one_connection_carries_calls_and_other_requests_in_turn(connection, provider, traces):
    sockets = set()
    for body in (BODY, STREAM_BODY, BODY):
        provider.play(Reply(), Reply(body=b"{}"))
        connection.request("POST", CHAT.route, body)
        connection.getresponse().read()
        connection.request("GET", "/health")
        assert connection.getresponse().read() == b"{}"
        sockets.add(connection.sock)
    assert (len(sockets), len(traces.spans)) == (1, 3)
    traces.check_bill(provider)


def test_a_response_that_is_asked_for_too_early_still_counts(connection, provider, traces):
    connection.request("POST", CHAT.route, BODY)
    first = connection.getresponse()
    assert first.peek()
    connection.request("POST", CHAT.route, BODY)
    with pytest.raises(http.client.ResponseNotReady):
        connection.getresponse()
    first.read()
    connection.getresponse().read()
    assert [span["outcome"] for span in traces.spans] == ["completed"] * 2
    traces.check_bill(provider)


@pytest.mark.parametrize("body", [BODY, STREAM_BODY], ids=["whole", "streamed"])
def test_missing_usage_leaves_the_connection_fit_for_the_next_call(body, connection, provider, traces):
    traces.instrument(require_usage=True)
    provider.play(Reply(reports_usage=False))
    connection.request("POST", CHAT.route, body)
    with pytest.raises(UsageMissing):
        connection.getresponse().read()
    connection.request("POST", CHAT.route, BODY)
    assert json.load(connection.getresponse())["usage"]


def test_a_subclass_that_sends_without_a_socket_is_not_made_to_connect(traces):
    written = []

    class Offline(http.client.HTTPConnection):
        send = staticmethod(written.append)

    with refusing_port() as port:
        connection = Offline("127.0.0.1", port)
        connection.request("POST", CHAT.route, BODY)
    assert (connection.sock, written[-1]) == (None, BODY)


def test_a_call_under_a_framework_is_that_frameworks_call(connection, provider, traces):
    models = pytest.importorskip("langchain_core.language_models")

    class Model(models.SimpleChatModel):
        _llm_type = "own"

        def _call(self, *args, **kwargs):
            in_pieces(connection)
            return json.load(connection.getresponse())["choices"][0]["message"]["content"]

    Model().invoke("Hello")
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)


def close(connections):
    connections[0].close()


def drop_in_a_cycle(connections):
    connections[0].itself = connections[0]
    connections.clear()
    gc.collect()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("leave", [close, list.clear, drop_in_a_cycle])
@pytest.mark.parametrize("fetches", [False, True], ids=["never fetched", "unread"])
def test_a_response_that_is_left_is_cancelled_and_estimated(leave, fetches, provider, traces):
    connections = [connect(provider)]
    connections[0].request("POST", CHAT.route, STREAM_BODY)
    if fetches:
        connections[0].getresponse()
    assert traces.spans == []
    leave(connections)
    span = traces.one("model_call")
    assert (span["outcome"], span["usage.source"]) == ("cancelled", "estimated")


def test_a_call_does_not_wait_for_a_response_that_is_not_being_fetched(connection, provider, traces, monkeypatch):
    monkeypatch.setattr(stalls, "UNREAD_S", 0.01)
    traces.instrument(budgets=[Budget(output_tokens=4100, action="stop", per="all")], max_wait=10**9)
    connection.request("POST", CHAT.route, BODY)
    with closing(connect(provider)) as second, pytest.raises(BudgetExhausted) as refusal:
        second.request("POST", CHAT.route, BODY)
    assert refusal.value.cause == "reserved"


@pytest.mark.parametrize("body", [BODY, STREAM_BODY], ids=["before the headers", "in the stream"])
def test_a_timeout_is_failed_and_estimated(body, connection, provider, traces):
    release = threading.Event()
    provider.play(Reply(wait=release.wait) if body == BODY else Reply(stall=release.wait))
    connection.request("POST", CHAT.route, body)
    source = connection if body == BODY else connection.getresponse()
    connection.sock.settimeout(0.02)
    with pytest.raises(TimeoutError):
        source.getresponse() if body == BODY else list(source)
    release.set()
    span = traces.one("model_call")
    assert (span["outcome"], span["usage.source"], span.facts.category) == ("failed", "estimated", "timeout")


def test_a_connection_that_cannot_be_made_fails_where_it_did_and_costs_nothing(traces):
    with refusing_port() as port, pytest.raises(ConnectionRefusedError):
        start(http.client.HTTPConnection("127.0.0.1", port))
    span = traces.one("model_call")
    assert (span["outcome"], span["usage.source"], span.facts.category) == ("failed", "none", "connection")


def test_a_subclass_that_calls_the_base_class_by_name_is_counted(provider, traces):
    base = http.client.HTTPConnection

    class Client(base):
        def ask(self):
            base.putrequest(self, "POST", CHAT.route)
            base.putheader(self, "Content-Length", len(BODY))
            base.endheaders(self, BODY)
            return base.getresponse(self).read()

    with closing(Client("127.0.0.1", provider.server_port)) as client:
        client.ask()
    assert len(traces.spans) == 1
    traces.check_bill(provider)


def test_a_call_through_a_proxy_has_the_providers_address(connection, provider, traces):
    connection.request("POST", f"http://gateway.test:8080{CHAT.route}?key=secret", BODY)
    connection.getresponse().read()
    span = traces.one("model_call")
    assert (span["server.address"], span["server.port"]) == ("gateway.test", 8080)
    assert "secret" not in str(span.attributes)
    traces.check_bill(provider)


@pytest.mark.parametrize("send", [WAYS_TO_SEND["bytes"], in_pieces], ids=["whole", "in pieces"])
def test_a_call_through_a_tunnel_has_the_providers_address(send, traces):
    with recording_server() as proxy, closing(connect(proxy)) as connection:
        connection.set_tunnel("gateway.test", 8080)
        send(connection)
        connection.getresponse().read()
    span = traces.one("model_call")
    assert (span["server.address"], span["server.port"], span.tokens) == ("gateway.test", 8080, (1000, 100))
    assert proxy.received[0].startswith(b"CONNECT gateway.test:8080 ")


def test_a_tunnel_that_is_refused_costs_nothing(traces):
    with recording_server(tunnel_status=407) as proxy, closing(connect(proxy)) as connection:
        connection.set_tunnel("gateway.test", 8080)
        with pytest.raises(OSError, match="407"):
            connection.request("POST", CHAT.route, BODY)
    assert (traces.one("model_call")["outcome"], traces.one("model_call")["usage.source"]) == ("failed", "none")
