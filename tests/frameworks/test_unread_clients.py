# needs: xai-sdk google-ai-generativelanguage pycurl curl_cffi tornado uvloop httpx aiohttp pyopenssl
"""Real clients that send through gRPC, libcurl, uvloop or pyOpenSSL. We cannot count their calls, so we name hosts."""

import asyncio
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import curl_cffi
import grpc
import httpx
import pycurl
import pytest
import uvloop
import xai_sdk
from google.ai import generativelanguage_v1beta as gemini
from OpenSSL import SSL
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from scripted_provider import Reply
from tornado.curl_httpclient import CurlAsyncHTTPClient
from tornado.simple_httpclient import SimpleAsyncHTTPClient
from unseen_ways import BODY, CHAT, OPENAI, by_stream, request, tls_provider
from xai_sdk.chat import user

import spanledger

LOOPBACK = ("127.0.0.1",)
GEMINI_REQUEST = {"model": "models/gemini-2.5-flash"}


class EmptyReplies(grpc.GenericRpcHandler):
    """Answers every gRPC method with an empty message."""

    def __init__(self):
        self.methods = []

    def service(self, details):
        self.methods.append(details.method)
        return grpc.unary_stream_rpc_method_handler(lambda request, context: iter([b""]))


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    handler = EmptyReplies()
    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, [handler])
        handler.target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield handler
        server.stop(None).wait()


def hosts_after(action, *args, **options):
    with spanledger.turn() as turn:
        action(*args, **options)
    assert turn.report.usage.exact == (not turn.report.unseen_hosts)
    return turn.report.unseen_hosts


def test_xai_raises_the_alarm_with_each_call_and_not_before(service, traces):
    with xai_sdk.Client(api_key="unused", api_host=service.target, use_insecure_channel=True) as client:
        chat = client.chat.create(model="grok-4", messages=[user("Hello")])
        client.models.list_language_models()
        assert traces.of("unseen") == []
        assert hosts_after(chat.sample) == hosts_after(chat.sample) == LOOPBACK


def test_googles_client_raises_the_alarm_also_for_a_stream(service, traces):
    with grpc.insecure_channel(f"dns:///{service.target}") as channel:
        transport = gemini.GenerativeServiceClient.get_transport_class("grpc")(channel=channel)
        client = gemini.GenerativeServiceClient(transport=transport)
        assert hosts_after(client.count_tokens, GEMINI_REQUEST) == ()
        assert hosts_after(client.generate_content, GEMINI_REQUEST) == LOOPBACK
        assert hosts_after(lambda: list(client.stream_generate_content(GEMINI_REQUEST))) == LOOPBACK
    assert len(service.methods) == 3


async def test_googles_async_client_raises_the_alarm(service, traces):
    async with grpc.aio.insecure_channel(service.target) as channel:
        transport = gemini.GenerativeServiceClient.get_transport_class("grpc_asyncio")(channel=channel)
        client = gemini.GenerativeServiceAsyncClient(transport=transport)
        with spanledger.turn() as turn:
            assert isinstance(await client.generate_content(GEMINI_REQUEST), gemini.GenerateContentResponse)
            assert len([chunk async for chunk in await client.stream_generate_content(GEMINI_REQUEST)]) == 1
    assert turn.report.unseen_hosts == LOOPBACK


def test_every_way_to_call_a_method_is_seen_until_uninstrumenting(service, traces):
    with grpc.insecure_channel(service.target) as channel:
        predict = channel.unary_unary("/google.cloud.aiplatform.v1beta1.PredictionService/GenerateContent")
        assert isinstance(predict, grpc.UnaryUnaryMultiCallable)
        assert hosts_after(predict.with_call, b"") == LOOPBACK
        assert hosts_after(lambda: predict.future(b"").result()) == LOOPBACK

        spanledger.uninstrument()
        with spanledger.turn() as turn:
            assert predict(b"") == b""
    assert turn.report.unseen_hosts == ()


def test_other_grpc_raises_no_alarm_even_at_a_gateway(service, traces, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://{service.target}")
    exporter = OTLPSpanExporter(endpoint=service.target, insecure=True)
    with grpc.insecure_channel(service.target) as channel:
        assert hosts_after(channel.unary_unary("/shop.Orders/Create"), b"") == ()
    assert hosts_after(exporter.export, [span.raw for span in traces.spans]) == ()
    exporter.shutdown()
    assert len(service.methods) == 2


def pycurl_handle(url):
    handle = pycurl.Curl()
    handle.setopt(pycurl.URL, url)
    handle.setopt(pycurl.POSTFIELDS, BODY)
    handle.setopt(pycurl.WRITEDATA, io.BytesIO())
    return handle


def by_pycurl(url):
    pycurl_handle(url).perform()


def by_curl_cffi(url):
    curl_cffi.post(url, data=BODY)


def by_curl_cffi_stream(url):
    with curl_cffi.Session() as session, session.stream("POST", url, data=BODY) as response:
        list(response.iter_content())


async def by_async_curl_cffi(url):
    async with curl_cffi.AsyncSession() as session:
        await session.post(url, data=BODY)


async def by_tornado(url, client_class=SimpleAsyncHTTPClient):
    client = client_class(force_instance=True)
    await client.fetch(url, method="POST", body=BODY)
    client.close()


async def by_tornado_with_curl(url):
    await by_tornado(url, CurlAsyncHTTPClient)


@pytest.mark.parametrize(
    "way", [by_pycurl, by_curl_cffi, by_curl_cffi_stream, by_async_curl_cffi, by_tornado, by_tornado_with_curl]
)
def test_a_models_url_raises_the_alarm_and_no_other(way, provider, traces):
    def send(url):
        result = way(url)
        if result is not None:
            asyncio.run(result)

    provider.play(Reply(body=b"{}"))
    assert hosts_after(send, provider.url + "/orders") == ()
    assert hosts_after(send, provider.url + CHAT) == LOOPBACK
    assert len(provider.requests) == 2


def test_a_kept_handle_of_pycurl_marks_each_turn(provider, traces):
    handle = pycurl_handle(f"http://{OPENAI}:{provider.server_port}{CHAT}")
    handle.setopt(pycurl.RESOLVE, [f"{OPENAI}:{provider.server_port}:127.0.0.1"])
    handle.setopt(pycurl.PROXY, "")
    assert hosts_after(handle.perform) == hosts_after(handle.perform) == (OPENAI,)


def test_pycurls_class_behaves_as_before(traces):
    spanledger.uninstrument()
    original = pycurl.Curl
    earlier = pycurl.Curl()
    traces.instrument()

    class Own(pycurl.Curl):
        pass

    assert isinstance(earlier, pycurl.Curl)
    assert (isinstance(earlier, Own), isinstance(Own(), Own)) == (False, True)
    assert issubclass(original, pycurl.Curl)
    assert repr(pycurl.Curl) == repr(original)
    spanledger.uninstrument()
    assert pycurl.Curl is original


def test_uvloop_hides_no_stream(provider, traces):
    assert hosts_after(uvloop.run, by_stream("127.0.0.1", provider.server_port)) == LOOPBACK


def test_tls_on_uvloop_is_watched_unless_a_traced_library_sends(tmp_path, traces):
    async def by_protocol():
        with socket.create_connection(("127.0.0.1", provider.server_port)) as sock:
            reader, writer = await asyncio.open_connection(sock=sock, ssl=tls, server_hostname=OPENAI)
            writer.write(request(OPENAI))
            await reader.readuntil(b"usage")
            writer.close()

    async def by_traced_libraries():
        url = f"https://127.0.0.1:{provider.server_port}/v1/files"
        async with httpx.AsyncClient(verify=tls) as client:
            await client.post(url, content=b"file", extensions={"sni_hostname": OPENAI})
        async with aiohttp.ClientSession() as session:
            await session.post(url, data=b"file", ssl=tls, server_hostname=OPENAI)

    with tls_provider(tmp_path) as (provider, tls):
        provider.play(Reply(body=b"{}"), Reply(body=b"{}"))
        assert hosts_after(uvloop.run, by_traced_libraries()) == ()
        assert hosts_after(uvloop.run, by_protocol()) == (OPENAI,)


@pytest.mark.parametrize(("host", "named"), [(OPENAI, (OPENAI,)), ("shop.test", ())])
def test_pyopenssl_names_a_model_host_once_it_sends(host, named, tmp_path, traces):
    with tls_provider(tmp_path) as (provider, _), socket.create_connection(provider.server_address) as sock:
        connection = SSL.Connection(SSL.Context(SSL.TLS_METHOD), sock)
        connection.set_tlsext_host_name(host.encode())
        connection.set_connect_state()
        assert hosts_after(connection.do_handshake) == ()
        assert hosts_after(connection.sendall, request(host)) == named
        connection.recv(1)
