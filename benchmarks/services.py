"""The cost of carrying a turn over HTTP, to a FastAPI service in another process on this machine."""

import http.client
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from service_fixtures import running_service

import spanledger
from spanledger._process.carriers.services import asgi

BUDGET = spanledger.Budget(cost_usd=1e6, action="stop")
MODEL_CALL = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]})
REQUESTS = 100
REPEATS = 3


def microseconds(workload, send, count=REQUESTS):
    """The least time that one request took, by the clock."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        workload(send, count)
        times.append((time.perf_counter() - began) / count)
    return 1e6 * min(times)


def outside_a_turn(send, count):
    for _ in range(count):
        send()


def one_for_each_turn(send, count):
    for _ in range(count):
        many_from_one_turn(send, 1)


def many_from_one_turn(send, count):
    with spanledger.turn(budget=BUDGET):
        outside_a_turn(send, count)


def measure_clients(service):
    def send(*request):
        connection = http.client.HTTPConnection("127.0.0.1", service.ports["fastapi"])
        connection.request(*request)
        connection.getresponse().read()
        connection.close()

    requests = {
        "no model": lambda: send("GET", "/work"),
        "gateway": lambda: send("POST", "/aliasing/chat/completions", MODEL_CALL, {"content-type": "application/json"}),
    }
    titles = ("no turn", "1 a turn", f"{REQUESTS} a turn")
    print(f"{'µs for a request':24}" + "".join(f"{title:>12}" for title in titles))
    for listing, services in (("not listed", []), ("listed", service.settings["services"])):
        spanledger.instrument(store_url=service.store_url, services=services)
        for name, request in requests.items():
            workloads = (outside_a_turn, one_for_each_turn, many_from_one_turn)
            figures = "".join(f"{microseconds(workload, request):12,.0f}" for workload in workloads)
            print(f"{listing + ', ' + name:24}{figures}")


def measure_server_hook():
    scope = {"type": "http", "headers": [(b"x-header-%d" % number, b"value") for number in range(10)]}

    def call_app():
        asgi._call_app(lambda *arguments: None, None, (scope, None, None), {})

    print(f"A server's hook takes {microseconds(outside_a_turn, call_app, 20_000):.1f} µs if there is no ticket.")


def main():
    with TemporaryDirectory() as folder, running_service(Path(folder), "fastapi") as service:
        measure_clients(service)
        measure_server_hook()


if __name__ == "__main__":
    main()
