"""A response that a test library replays counts as when it was live, whichever was imported first."""

import json
import sys

import canned
import pytest
from cli_apps import app, finish, started

pytestmark = pytest.mark.integration

each_order = pytest.mark.parametrize("first", ["LIBRARY", "spanledger; spanledger.instrument()"], ids=["it", "us"])
COUNT = """
import os, spanledger
spanledger.instrument()
URL = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}

def count(ask):
    with spanledger.turn() as turn:
        ask()
    print(turn.report.usage.model_calls, turn.report.usage.input_tokens, turn.report.usage.exact)
"""


def printed(tmp_path, library, first, source):
    pytest.importorskip(library)
    _, script = app(tmp_path, f"import {first.replace('LIBRARY', library)}", f"import {library}", COUNT, source)
    with started(sys.executable, script, cwd=tmp_path) as process:
        ended = finish(process)
    assert (ended.code, ended.err) == (0, "")
    return ended.out.splitlines()


@each_order
def test_vcr_through_aiohttp(first, provider, tmp_path):
    pytest.importorskip("aiohttp")
    source = """
        import aiohttp, asyncio

        async def ask():
            async with aiohttp.ClientSession() as session, session.post(URL, json=BODY) as response:
                assert (await response.json())["choices"]

        for _ in ("record", "replay"):
            with vcr.use_cassette("cassette.yaml"):
                count(lambda: asyncio.run(ask()))
        count(lambda: asyncio.run(ask()))
    """
    assert printed(tmp_path, "vcr", first, source) == [f"1 {provider.bill[0].input} True"] * 3
    assert len(provider.bill) == 2


@each_order
def test_requests_mock(first, provider, tmp_path):
    source = f"""
        import requests
        with requests_mock.Mocker() as mocker:
            mocker.post(URL, text={json.dumps(canned.chat())!r})
            count(lambda: requests.post(URL, json=BODY).json())
            count(lambda: list(requests.post(URL, json=BODY, stream=True).iter_lines()))
        count(lambda: requests.post(URL, json=BODY))
    """
    assert printed(tmp_path, "requests_mock", first, source) == ["1 1000 True"] * 2 + [
        f"1 {provider.bill[0].input} True"
    ]


ASKING_WITH_HTTP_CLIENT = """
    import http.client, io, json, urllib.parse, urllib.request, urllib3
    DATA = json.dumps(BODY).encode()
    ADDRESS = urllib.parse.urlsplit(URL)

    def bare():
        connection = http.client.HTTPConnection(ADDRESS.netloc)
        connection.request("POST", ADDRESS.path, DATA)
        assert json.load(connection.getresponse())["choices"]

    def by_urllib():
        assert json.load(urllib.request.urlopen(URL, DATA))["choices"]

    def by_urllib3():
        assert json.loads(urllib3.PoolManager().request("POST", URL, body=DATA).data)["choices"]

    def with_a_file():
        request = urllib.request.Request(URL, io.BytesIO(DATA), {"Content-Length": len(DATA)})
        assert json.load(urllib.request.urlopen(request))["choices"]
"""


@each_order
def test_vcr_through_the_standard_library(first, provider, tmp_path):
    source = """
    for ask in (bare, by_urllib, by_urllib3, with_a_file):
        for _ in ("record", "replay"):
            with vcr.use_cassette(f"{ask.__name__}.yaml"):
                count(ask)
        count(ask)
    """
    lines = printed(tmp_path, "vcr", first, ASKING_WITH_HTTP_CLIENT + source)
    assert (lines, len(provider.bill)) == ([f"1 {provider.bill[0].input} True"] * 12, 8)


def test_tracing_that_starts_inside_a_cassette_holds_after_it(provider, tmp_path):
    source = """
    spanledger.uninstrument()
    with vcr.use_cassette("cassette.yaml"):
        spanledger.instrument()
        count(bare)
    count(bare)
    """
    lines = printed(tmp_path, "vcr", "LIBRARY", ASKING_WITH_HTTP_CLIENT + source)
    assert (lines, len(provider.bill)) == ([f"1 {provider.bill[0].input} True"] * 2, 2)
