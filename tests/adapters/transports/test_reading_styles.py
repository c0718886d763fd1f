"""The many ways in which apps send and read with requests and aiohttp."""

import asyncio
import functools
import gzip
import io
import json
import threading

import canned
import pytest
from scripted_provider import Reply
from sending import Wire, each_sender

import spanledger

CHAT = Wire()
WHISPERED = {"text": "Hello", "usage": {"type": "duration", "seconds": 120}}
GZIPPED = Reply(body=gzip.compress(json.dumps(canned.chat()).encode()), headers={"content-encoding": "gzip"})


@pytest.fixture
def requests():
    return pytest.importorskip("requests")


@pytest.fixture
def aiohttp():
    return pytest.importorskip("aiohttp")


@pytest.mark.parametrize(
    "read",
    [
        lambda response: response.text,
        lambda response: list(response.iter_lines()),
        lambda response: list(response.iter_content()),
        lambda response: response.raw.read(),
        lambda response: list(iter(lambda: response.raw.read(7), b"")),
        lambda response: list(response.raw),
        lambda response: io.BufferedReader(response.raw).read(100_000),
    ],
)
def test_each_way_to_read_a_stream_of_requests_counts(read, requests, provider, traces):
    with requests.post(provider.url + CHAT.route, json=CHAT.body(True), stream=True) as response:
        assert read(response)
    assert traces.one("model_call")["outcome"] == "completed"
    traces.check_bill(provider)


def inside_with(raw):
    with raw as file:
        return file.read()


def as_text(raw):
    raw.auto_close = False
    return json.load(io.TextIOWrapper(raw, "utf-8"))


def with_read_replaced(raw):
    raw.read = functools.partial(raw.read, decode_content=True)
    return raw.read(10) + raw.read()


@pytest.mark.parametrize(
    "read",
    [
        next,
        inside_with,
        with_read_replaced,
        lambda raw: raw.data,
        lambda raw: raw.json(),
        lambda raw: raw.readlines(),
        as_text,
        lambda raw: (isinstance(raw, io.IOBase), type(raw).__name__, hasattr(raw, "stream"), raw.read()),
    ],
)
def test_the_raw_file_of_requests_behaves_as_before_and_counts(read, requests, provider, traces):
    provider.script = lambda asked: Reply(body=canned.chat())

    def result():
        with requests.post(provider.url + CHAT.route, json=CHAT.body(), stream=True) as response:
            return read(response.raw)

    traced = result()
    assert (traces.one("model_call")["outcome"], traces.one("model_call").tokens) == ("completed", (1000, 100))
    spanledger.uninstrument()
    assert traced == result()


def test_a_plain_file_from_a_transport_adapter_counts(requests, traces):
    class Adapter(requests.adapters.BaseAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.status_code = 200
            response.request = request
            response.raw = io.BytesIO(json.dumps(canned.chat()).encode())
            return response

    session = requests.Session()
    session.mount("http://", Adapter())
    with spanledger.turn() as turn:
        response = session.post(f"http://127.0.0.1{CHAT.route}", json=CHAT.body(), stream=True)
        assert (type(response.raw), response.json()) == (io.BytesIO, canned.chat())
    assert (turn.report.outcome, turn.report.usage.input_tokens) == ("completed", 1000)


def test_a_response_that_is_dropped_unread_is_estimated(requests, provider, traces):
    requests.post(provider.url + CHAT.route, json=CHAT.body(True), stream=True)
    assert traces.one("model_call")["usage.source"] == "estimated"


def test_a_redirect_is_part_of_the_call(requests, provider, traces):
    provider.play(Reply(status=307, headers={"location": f"/moved{CHAT.route}"}))
    requests.post(provider.url + CHAT.route, json=CHAT.body())
    assert (len(provider.requests), traces.one("model_call")["outcome"]) == (2, "completed")
    traces.check_bill(provider)


def test_a_body_that_reading_would_use_up_is_sent_whole_and_counted(requests, provider, traces):
    requests.post(provider.url + CHAT.route, data=io.BytesIO(json.dumps(CHAT.body()).encode()))
    assert provider.requests[0].body == CHAT.body()
    traces.check_bill(provider)


@pytest.mark.integration
async def test_a_proxy_that_passes_on_compressed_bytes_is_counted(requests, aiohttp, provider, traces):
    provider.play(GZIPPED, GZIPPED)
    assert requests.post(provider.url + CHAT.route, json=CHAT.body(), stream=True).raw.read() == GZIPPED.body
    async with aiohttp.ClientSession(provider.url, auto_decompress=False) as session:
        assert await (await session.post(CHAT.route, json=CHAT.body())).read() == GZIPPED.body
    assert [span.tokens for span in traces.spans] == [(1000, 100)] * 2


async def lines(content):
    return [line async for line in content]


async def chunks(content):
    return [chunk async for chunk, _ in content.iter_chunks()]


async def pieces(content):
    return [piece async for piece in content.iter_chunked(7)]


async def by_readline(content):
    found = []
    while line := await content.readline():
        found.append(line)
    return found


@pytest.mark.integration
@pytest.mark.parametrize("read", [lines, chunks, pieces, by_readline])
async def test_each_way_to_read_a_stream_of_aiohttp_counts(read, aiohttp, provider, traces):
    async with aiohttp.ClientSession(provider.url) as session:
        response = await session.post(CHAT.route, data=json.dumps(CHAT.body(True)))
        assert b"".join(await read(response.content)).endswith(b"[DONE]\n\n")
        traces.check_bill(provider)


@pytest.mark.integration
async def test_a_reply_that_has_come_counts_though_the_app_never_reads_it(aiohttp, provider, traces):
    async with aiohttp.ClientSession(provider.url) as session, session.post(CHAT.route, json=CHAT.body()) as response:
        await response.content.wait_eof()
    traces.check_bill(provider)


@pytest.mark.integration
async def test_a_read_that_times_out_does_not_end_the_call(aiohttp, provider, traces):
    release = threading.Event()
    provider.play(Reply(stall=release.wait))
    async with (
        aiohttp.ClientSession(provider.url) as session,
        session.post(CHAT.route, json=CHAT.body(True)) as response,
    ):
        while b"Here" not in await response.content.readany():
            pass
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(response.content.readany(), 0.01)
        release.set()
        await response.read()
    assert traces.one("model_call")["outcome"] == "completed"


@pytest.mark.integration
async def test_a_status_that_aiohttp_raises_for_is_not_billed(aiohttp, provider, traces):
    provider.play(Reply(status=503))
    async with aiohttp.ClientSession(provider.url, raise_for_status=True) as session:
        with pytest.raises(aiohttp.ClientResponseError):
            await session.post(CHAT.route, json=CHAT.body())
    span = traces.one("model_call")
    assert (span["usage.source"], span["http.response.status_code"]) == ("none", 503)


@pytest.mark.integration
async def test_a_reply_that_middleware_has_read_counts(aiohttp, provider, traces):
    async def look(response):
        await response.read()

    async with aiohttp.ClientSession(provider.url, raise_for_status=look) as session:
        await session.post(CHAT.route, json=CHAT.body())
    traces.check_bill(provider)


@each_sender
async def test_a_forms_model_is_read(sender, provider, traces):
    provider.play(Reply(body=WHISPERED))
    form = {"data": {"model": "whisper-1"}, "files": {"file": ("a.wav", b"RIFF")}}
    if sender.package == "aiohttp":
        form = {"data": pytest.importorskip("aiohttp").FormData({"model": "whisper-1", "file": io.BytesIO(b"RIFF")})}
    with spanledger.turn() as turn:
        await sender.send(f"{provider.url}/v1/audio/transcriptions", **form)
    assert (turn.report.usage.cost_usd, turn.report.usage.exact) == (0.012, True)
