"""The CPU time that we add to an HTTP request that is not a model's.

Each function that we wrap is replaced by one that only calls the next, as the library's noise would hide what is
measured. So a request of requests still passes our wrappers on urllib3 and `http.client`.
"""

import http.client
import socket
import time
import timeit
import urllib.request

import aiohttp
import botocore.session
import httpx2
import requests
import urllib3
from workloads import start_sdk

import spanledger

HOST = "shop.example.com"
PATH = "/api/v2/customers/12345/orders?page=2"
URL = f"https://{HOST}{PATH}"
RUNS = 5_000
ROUNDS = 40

# Neither of these ever connects.
connection = http.client.HTTPSConnection(HOST)
pool = urllib3.HTTPSConnectionPool(HOST)


def nothing(*args, **kwargs):
    pass


def by_http_client(method):
    connection.putrequest(method, PATH)
    connection.endheaders()
    connection.getresponse()


def replace_the_libraries_functions():
    for name in ("putrequest", "endheaders", "getresponse"):
        setattr(http.client.HTTPConnection, name, nothing)
    urllib.request.OpenerDirector.open = lambda self, request: by_http_client(request.method)
    urllib3.HTTPConnectionPool.urlopen = lambda self, method, url: by_http_client(method)
    urllib3.PoolManager.urlopen = lambda self, method, url: pool.urlopen(method, PATH)
    requests.Session.request = nothing
    requests.Session.send = lambda self, request: pool.urlopen(request.method, PATH)
    botocore.client.BaseClient._make_api_call = lambda self, operation, params: pool.urlopen("POST", "/")
    httpx2.Client._send_handling_auth = nothing
    aiohttp.ClientSession._request = nothing


def workloads(method):
    opener = urllib.request.OpenerDirector()
    urllib_request = urllib.request.Request(URL, method=method)
    pools = urllib3.PoolManager()
    session = requests.Session()
    prepared = requests.Request(method, URL).prepare()
    client = httpx2.Client()
    httpx_request = client.build_request(method, URL)
    unopened = object.__new__(aiohttp.ClientSession)  # A real one needs a running event loop.

    yield f"http.client {method}", lambda: by_http_client(method)
    yield f"urllib {method}", lambda: opener.open(urllib_request)
    yield f"urllib3 {method}", lambda: pools.urlopen(method, URL)
    yield f"requests {method}", lambda: (session.request(), session.send(prepared))
    yield f"httpx2 {method}", lambda: client._send_handling_auth(httpx_request)
    yield f"aiohttp {method}", lambda: unopened.request(method, URL)
    if method == "POST":
        dynamodb = botocore.session.get_session().create_client(
            "dynamodb", "us-east-1", aws_access_key_id="unused", aws_secret_access_key="unused"
        )
        yield "botocore POST", lambda: dynamodb._make_api_call("ListTables", {})


def connect(server):
    """Open and close a real connection on loopback. Its name is looked up first, as a library would do it."""
    with socket.create_connection(server.getsockname()):
        server.accept()[0].close()


def microseconds(sends):
    """Return the least time for each. They take turns, so that a busy spell of the machine does not fall on one."""
    least = dict.fromkeys(sends, float("inf"))
    for _ in range(ROUNDS):
        for name, send in sends.items():
            seconds = timeit.timeit(send, number=RUNS, timer=time.thread_time)
            least[name] = min(least[name], seconds / RUNS * 1e6)
    return least


def main():
    start_sdk()
    replace_the_libraries_functions()
    sends = dict([*workloads("GET"), *workloads("POST")])
    server = socket.create_server(("127.0.0.1", 0))
    sends["a new connection"] = lambda: connect(server)
    bare = microseconds(sends)
    spanledger.instrument()
    for name, traced in microseconds(sends).items():
        print(f"{name}: {traced - bare[name]:.1f} µs added")

    # The first model call that is made with `http.client` itself has more of its methods wrapped.
    connection.putrequest("POST", "/v1/chat/completions")
    connection.close()
    name = "http.client GET"
    traced = microseconds({name: sends[name]})[name]
    print(f"{name}, in a process that calls models with it: {traced - bare[name]:.1f} µs added")


if __name__ == "__main__":
    main()
