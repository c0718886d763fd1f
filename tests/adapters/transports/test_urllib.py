"""What urllib and urllib3 add to `http.client`: redirects, retries, pools, proxies and the libraries above them."""

import gzip
import http.client
import io
import json
import ssl
import threading
import urllib.error
import urllib.request
import urllib.response
from contextlib import closing

import canned
import pytest
from opentelemetry.instrumentation.utils import suppress_instrumentation
from scripted_provider import Reply
from sending import NOVA, TIMEOUT_S, ConverseWire, MessagesWire, Wire, bedrock
from wire_servers import certificate_for, recording_server, refusing_port

import spanledger
from spanledger import Budget, BudgetExhausted

CHAT = Wire()
BODY = json.dumps(CHAT.body()).encode()
STREAM_BODY = json.dumps(CHAT.body(True)).encode()
NO_CALLS = Budget(model_calls=0, action="stop")


@pytest.fixture
def urllib3():
    return pytest.importorskip("urllib3")


@pytest.fixture
def requests():
    return pytest.importorskip("requests")


@pytest.fixture
def url(provider):
    return provider.url + CHAT.route


def by_urllib(url, body=BODY, headers=(), *, proxy=None, trusts=None):
    handlers = [urllib.request.ProxyHandler({"http": proxy, "https": proxy} if proxy else {})]
    if trusts:
        handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=trusts)))
    request = urllib.request.Request(url, body, dict(headers))
    with urllib.request.build_opener(*handlers).open(request, timeout=TIMEOUT_S) as response:
        return response.read()


def by_urllib3(url, body=BODY, headers=(), *, proxy=None, trusts=None):
    urllib3 = pytest.importorskip("urllib3")
    options = {"ca_certs": trusts} if trusts else {}
    with urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options) as pools:
        with closing(pools.request("POST", url, body=body, headers=dict(headers), preload_content=False)) as response:
            content = b"".join(response.stream())
        pools.connection_from_url(url).close()
    return content


both_libraries = pytest.mark.parametrize("send", [by_urllib, by_urllib3])


@both_libraries
@pytest.mark.parametrize("as_sent", [io.BytesIO, lambda body: iter([body[:9], body[9:]])], ids=["file", "iterator"])
@pytest.mark.parametrize("wire", [CHAT, MessagesWire()], ids=["chat", "messages"])
def test_a_body_that_reading_would_use_up_is_counted_with_its_model(send, as_sent, wire, provider, traces):
    body = json.dumps(wire.body(True)).encode()
    send(provider.url + wire.route, as_sent(body), {"Content-Length": str(len(body))})
    span = traces.one("model_call")
    assert (provider.requests[0].body, span["gen_ai.request.model"]) == (wire.body(True), wire.model)
    assert span["outcome"] == "completed"
    traces.check_bill(provider)


@both_libraries
@pytest.mark.parametrize("as_sent", [bytes, io.BytesIO])
def test_a_refusal_is_neither_wrapped_nor_retried(send, as_sent, traces):
    with recording_server() as server, pytest.raises(BudgetExhausted), spanledger.turn(budget=NO_CALLS):
        send(server.url + CHAT.route, as_sent(BODY))
    assert (server.received, len(traces.of("model_call"))) == ([], 1)


@both_libraries
def test_a_reply_that_is_fetched_after_a_redirect_belongs_to_the_call(send, url, provider, traces):
    provider.play(Reply(status=303, headers={"location": "/results/1"}), Reply(body=canned.chat()))
    send(url)
    assert (traces.one("model_call")["outcome"], traces.one("model_call").tokens) == ("completed", (1000, 100))


def test_a_request_that_is_redirected_to_a_model_is_counted(url, provider, traces):
    provider.play(Reply(status=307, headers={"location": url}))
    by_urllib3(provider.url + "/ask")
    assert len(traces.spans) == 1
    traces.check_bill(provider)


@both_libraries
def test_a_call_through_a_proxy_has_the_providers_address(send, provider, traces):
    send(f"http://gateway.test{CHAT.route}", proxy=provider.url)
    assert (traces.one("model_call")["server.address"], traces.one("model_call")["server.port"]) == ("gateway.test", 80)
    traces.check_bill(provider)


@pytest.mark.integration
@both_libraries
@pytest.mark.parametrize("as_sent", [bytes, io.BytesIO])
@pytest.mark.parametrize("is_tunnelled", [False, True], ids=["direct", "tunnel"])
def test_a_call_over_tls_is_counted(send, as_sent, is_tunnelled, tmp_path, traces):
    context, certificate = certificate_for(tmp_path, "gateway.test")
    with recording_server(tls=context) as server:
        address = ("gateway.test", 443) if is_tunnelled else server.server_address
        url = f"https://{address[0]}:{address[1]}{CHAT.route}"
        send(url, as_sent(BODY), proxy=server.url if is_tunnelled else None, trusts=certificate)
    span = traces.one("model_call")
    assert ((span["server.address"], span["server.port"]), span.tokens) == (address, (1000, 100))


@pytest.mark.integration
@both_libraries
def test_a_certificate_that_is_not_trusted_costs_nothing(send, tmp_path, traces):
    context, _ = certificate_for(tmp_path)
    with recording_server(tls=context) as server, pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
        send(server.url.replace("http", "https") + CHAT.route)
    span = traces.one("model_call")
    assert (span["outcome"], span["usage.source"], span.facts.category) == ("failed", "none", "connection")


@both_libraries
def test_a_connection_that_is_never_made_leaves_the_totals_exact(send, traces):
    with refusing_port() as port, spanledger.turn() as turn, pytest.raises(Exception, match="refused"):
        send(f"https://127.0.0.1:{port}{CHAT.route}")
    assert (turn.report.outcome, turn.report.usage.exact) == ("failed", True)
    assert traces.one("model_call").facts.category == "connection"


@both_libraries
def test_a_request_with_a_malformed_header_costs_nothing(send, url, traces):
    with pytest.raises(ValueError, match="header"):
        send(url, headers={"Authorization": "Bearer unused\n"})
    assert (traces.one("model_call")["outcome"], traces.one("model_call")["usage.source"]) == ("failed", "none")


@both_libraries
@pytest.mark.parametrize("as_sent", [bytes, io.BytesIO])
def test_a_request_with_tracing_suppressed_is_left_alone(send, as_sent, traces):
    with recording_server() as server, suppress_instrumentation():
        send(server.url + CHAT.route, as_sent(BODY))
    assert traces.spans == []


def test_urllib_raises_its_own_error_for_a_status_and_the_app_can_read_it(url, provider, traces):
    provider.play(Reply(status=503))
    with pytest.raises(urllib.error.HTTPError) as raised:
        urllib.request.urlopen(url, BODY)
    with raised.value as error:
        assert json.load(error)["type"] == "error"
    span = traces.one("model_call")
    assert (span["usage.source"], span.facts.retry.retryable, span.facts.receipts) == ("none", True, ("request-1",))


def test_urllib_gives_its_own_response_which_outlives_the_connection(url, provider, traces):
    with urllib.request.urlopen(urllib.request.Request(url), data=STREAM_BODY) as response:
        assert (type(response), response.url, traces.spans) == (http.client.HTTPResponse, url, [])
        assert list(response)[-2] == b"data: [DONE]\n"
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)


def test_a_request_with_another_method_is_no_call(url, provider, traces):
    with pytest.raises(urllib.error.HTTPError, match="501") as raised:
        urllib.request.urlopen(urllib.request.Request(url, method="PUT"), BODY)
    raised.value.close()
    assert traces.spans == []


def test_a_response_that_a_handler_of_urllib_has_replaced_is_read(url, provider, traces):
    class Unzipping(urllib.request.BaseHandler):
        def http_response(self, request, response):
            file = gzip.GzipFile(fileobj=io.BytesIO(response.read()))
            unzipped = urllib.response.addinfourl(file, response.headers, response.url, response.status)
            unzipped.msg = response.msg
            return unzipped

    provider.play(Reply(body=gzip.compress(json.dumps(canned.chat()).encode()), headers={"content-encoding": "gzip"}))
    assert json.load(urllib.request.build_opener(Unzipping).open(url, BODY)) == canned.chat()
    assert traces.one("model_call").tokens == (1000, 100)


WAYS_TO_READ = {
    "data": lambda response: response.data,
    "read some": lambda response: list(iter(lambda: response.read(7), b"")),
    "stream": lambda response: list(response.stream(7)),
    "read_chunked": lambda response: list(response.read_chunked()),
    "iteration": list,
    "drain": lambda response: response.drain_conn(),
}


@pytest.mark.parametrize("read", WAYS_TO_READ.values(), ids=WAYS_TO_READ)
def test_each_way_to_read_a_stream_of_urllib3_counts_and_frees_the_connection(read, urllib3, provider, traces):
    with urllib3.HTTPConnectionPool("127.0.0.1", provider.server_port, block=True) as pool:
        for _ in range(2):
            response = pool.urlopen("POST", CHAT.route, STREAM_BODY, preload_content=False, pool_timeout=0)
            assert type(response) is urllib3.HTTPResponse
            read(response)
        assert pool.num_connections == 1
    assert [span["outcome"] for span in traces.spans] == ["completed"] * 2
    traces.check_bill(provider)


@pytest.mark.parametrize("decodes", [True, False])
def test_a_compressed_body_that_urllib3_has_loaded_is_read(decodes, urllib3, url, provider, traces):
    provider.play(Reply(body=gzip.compress(json.dumps(canned.chat()).encode()), headers={"content-encoding": "gzip"}))
    urllib3.PoolManager().request("POST", url, body=BODY, decode_content=decodes)
    assert traces.one("model_call").tokens == (1000, 100)


def test_a_connection_of_urllib3_that_is_used_without_a_pool_is_counted(urllib3, provider, traces):
    with closing(urllib3.connection.HTTPConnection("127.0.0.1", provider.server_port)) as connection:
        connection.request("POST", CHAT.route, BODY)
        connection.getresponse().read()
    assert traces.one("model_call")["gen_ai.request.model"] == "gpt-4o"
    traces.check_bill(provider)


@pytest.mark.parametrize("as_sent", [bytes, io.BytesIO])
def test_a_pool_of_one_connection_still_serves_after_a_refusal(as_sent, urllib3, traces):
    with recording_server() as server, urllib3.HTTPConnectionPool(*server.server_address, block=True) as pool:
        with pytest.raises(BudgetExhausted), spanledger.turn(budget=NO_CALLS):
            pool.urlopen("POST", CHAT.route, as_sent(BODY))
        assert pool.urlopen("POST", CHAT.route, as_sent(BODY), pool_timeout=0).status == 200
    assert b"".join(server.received).count(b"POST") == 1


@pytest.fixture(params=["urllib3", "requests"])
def with_retries(request, urllib3, url):
    """A function that sends a call, which urllib3 retries once."""
    retries = urllib3.Retry(1, allowed_methods=None, status_forcelist=[429], respect_retry_after_header=False)

    def by_requests(timeout=TIMEOUT_S):
        requests = pytest.importorskip("requests")
        with requests.Session() as session:
            session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
            session.post(url, data=BODY, timeout=(TIMEOUT_S, timeout))

    def by_urllib3(timeout=TIMEOUT_S):
        timeouts = urllib3.Timeout(connect=TIMEOUT_S, read=timeout)
        urllib3.PoolManager().request("POST", url, body=BODY, retries=retries, timeout=timeouts)

    return by_requests if request.param == "requests" else by_urllib3


def test_a_retry_is_an_attempt_of_the_same_call(with_retries, provider, traces):
    provider.play(Reply(status=429))
    with spanledger.turn(budget=Budget(model_calls=1, action="stop")) as turn:
        with_retries()
    assert (turn.report.outcome, turn.report.usage.exact) == ("completed", True)
    assert (traces.one("model_call")["attempts"], traces.one("attempt").facts.category) == (2, "rate_limit")
    traces.check_bill(provider)


def test_retries_that_run_out_on_a_status_cost_nothing(with_retries, provider, traces):
    provider.play(Reply(status=429), Reply(status=429))
    with pytest.raises(Exception, match="too many 429"):
        with_retries()
    span = traces.one("model_call")
    assert (span["usage.source"], span.facts.category) == ("none", "rate_limit")
    assert span.facts.receipts == ("request-1", "request-2")


def hang_up():
    raise ConnectionError


def test_an_attempt_that_may_have_been_billed_leaves_the_totals_inexact(with_retries, provider, traces):
    provider.play(Reply(wait=hang_up))
    with spanledger.turn() as turn:
        with_retries()
    assert (len(provider.bill), turn.report.outcome, turn.report.usage.exact) == (2, "completed", False)


def test_a_budget_refuses_the_retry_of_an_attempt_that_timed_out(with_retries, provider, traces):
    release = threading.Event()
    provider.play(Reply(wait=release.wait))
    with pytest.raises(BudgetExhausted), spanledger.turn(budget=Budget(output_tokens=100, action="stop")):
        with_retries(timeout=0.02)
    release.set()
    assert traces.one("attempt").facts.category == "timeout"
    assert len(provider.requests) <= 1


@pytest.mark.parametrize("as_sent", [bytes, io.BytesIO])
@pytest.mark.parametrize(("disabled", "spans"), [("", 1), ("spanledger_requests", 0), ("spanledger_http_client", 1)])
def test_a_call_of_requests_is_its_own_instrumentors(as_sent, disabled, spans, requests, url, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", disabled)
    traces.instrument()
    requests.post(url, data=as_sent(BODY)).raise_for_status()
    assert len(traces.spans) == spans


def test_an_adapter_of_requests_that_is_used_without_a_session_is_counted(requests, url, provider, traces):
    with closing(requests.adapters.HTTPAdapter()) as adapter:
        assert adapter.send(requests.Request("POST", url, data=BODY).prepare()).json()
    assert len(traces.spans) == 1
    traces.check_bill(provider)


@pytest.mark.integration
@pytest.mark.parametrize(("disabled", "spans"), [("", 1), ("spanledger_botocore", 0), ("spanledger_http_client", 1)])
def test_a_call_of_botocore_is_its_own_instrumentors(disabled, spans, provider, traces, monkeypatch):
    spanledger.uninstrument()
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", disabled)
    traces.instrument()
    bedrock(provider).converse(modelId=NOVA, messages=ConverseWire().body()["messages"])
    assert (len(provider.bill), len(traces.spans)) == (1, spans)


@pytest.mark.integration
def test_an_operation_of_botocore_that_is_free_is_not_judged_by_its_address(provider, traces):
    traces.instrument(routes={"127.0.0.1/*": "unmetered"})
    provider.play(Reply(body=b"<Result><UploadId>1</UploadId></Result>"))
    bedrock(provider, "s3").create_multipart_upload(Bucket="logs", Key="v1/audio/speech")
    assert (len(provider.requests), traces.spans) == (1, [])


def test_an_exporter_is_left_alone_even_at_a_gateways_address(traces):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    traces.instrument(routes={"127.0.0.1/*": "openai_chat"}, budgets=[Budget(model_calls=0, action="stop", per="all")])
    with recording_server(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", closes=True) as collector:
        processor = BatchSpanProcessor(OTLPSpanExporter(collector.url + "/v1/traces"))
        traces.tracer_provider.add_span_processor(processor)
        traces.tracer.start_span("work").end()
        processor.shutdown()
    assert (len(collector.received), [span.name for span in traces.spans]) == (1, ["work"])
