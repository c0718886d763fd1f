"""The memory and time that tracing adds when an app reads a large response as bytes."""

import json
import time
import tracemalloc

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


def fetch(client):
    with client.embeddings.with_streaming_response.create(model="text-embedding-3-large", input="x") as response:
        return sum(map(len, response.iter_bytes()))


def measure(name, client):
    size = fetch(client)
    began = time.process_time()
    fetch(client)
    seconds = time.process_time() - began
    tracemalloc.start()
    fetch(client)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{name}: {size / 2**20:.0f} MiB read with a peak of {peak / 2**20:.1f} MiB, in {seconds:.2f} s of CPU")


def main():
    start_sdk()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=body()))
    client = openai.OpenAI(api_key="unused", http_client=httpx2.Client(transport=transport))
    measure("bare", client)
    spanledger.instrument()
    measure("traced", client)


if __name__ == "__main__":
    main()
