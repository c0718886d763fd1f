"""The memory and time that tracing adds when an app reads a large response as bytes."""

import itertools
import json
import time
import tracemalloc
from functools import partial

import httpx2
import openai
from workloads import start_sdk

import spanledger

VECTORS = 2048
VECTOR = json.dumps({"embedding": [0.0123456789 + n * 1e-9 for n in range(3072)]}).encode()


def body():
    yield b'{"data":[' + VECTOR
    for _ in range(VECTORS - 1):
        yield b"," + VECTOR
    yield b'],"model":"text-embedding-3-large","usage":{"prompt_tokens":7}}'


def fetch_vectors(client):
    with client.embeddings.with_streaming_response.create(model="text-embedding-3-large", input="x") as response:
        return sum(map(len, response.iter_bytes()))


def gemini_events():
    text = {"candidates": [{"content": {"parts": [{"text": "word " * 200}]}}]}
    yield from itertools.repeat(b"data: %s\r\n\r\n" % json.dumps(text).encode(), 100_000)
    yield b'data: {"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":7}}\r\n\r\n'


def fetch_stream():
    client = httpx2.Client(
        transport=httpx2.MockTransport(lambda request: httpx2.Response(200, content=gemini_events()))
    )
    with client.stream("POST", "http://127.0.0.1/v1/models/m:streamGenerateContent", json={"contents": []}) as response:
        return sum(map(len, response.iter_bytes()))


def measure(name, fetch):
    size = fetch()
    began = time.process_time()
    fetch()
    seconds = time.process_time() - began
    tracemalloc.start()
    fetch()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{name}: {size / 2**20:.0f} MiB read with a peak of {peak / 2**20:.1f} MiB, in {seconds:.2f} s of CPU")


def main():
    start_sdk()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=body()))
    client = openai.OpenAI(api_key="unused", http_client=httpx2.Client(transport=transport))
    for mode in ("bare", "traced"):
        if mode == "traced":
            spanledger.instrument()
        measure(f"vectors, {mode}", partial(fetch_vectors, client))
        measure(f"stream, {mode}", fetch_stream)


if __name__ == "__main__":
    main()
