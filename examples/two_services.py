"""An agent and a search service, in two processes, that draw on the same budgets for each trace and each tenant.

    spanledger run python examples/two_services.py

The agent keeps asking until the trace's budget stops it after five calls, of which the agent's own turn sees three.
One process starts the other, so they share budgets. Services that are started apart need the same SPANLEDGER_STORE_URL.

A scripted provider on loopback plays the model. With `--real` both use OpenAI and your OPENAI_API_KEY.
"""

import argparse
import multiprocessing
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from openai import OpenAI
from opentelemetry import propagate, trace
from scripted import Reply, scripted_unless

import spanledger
from spanledger import Budget

# Services share a budget's totals when they have the same store, and give it the same name, scope and window.
BUDGETS = [
    Budget(name="request", per="trace", model_calls=5, action="stop"),
    Budget(name="daily", per="tenant.id", window="day", cost_usd=20, action="stop"),
]


def ask(model, text):
    with OpenAI() as client:
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}])


class Search(BaseHTTPRequestHandler):
    def do_GET(self):
        # OpenTelemetry's instrumentation for a web framework does this for you.
        caller = propagate.extract(self.headers)
        with trace.get_tracer("search").start_as_current_span("GET /search", caller):
            try:
                # Take the tenant from a header only if nothing but your own services can reach this one.
                with spanledger.turn("search", attributes={"tenant.id": self.headers["x-tenant"]}):
                    ask("gpt-4o-mini", "Rank the results.")
                status = 200
            except spanledger.BudgetExhausted:
                status = 429
        self.send_response_only(status)
        self.end_headers()


def serve(ports):
    spanledger.instrument(budgets=BUDGETS)
    with HTTPServer(("127.0.0.1", 0), Search) as server:
        ports.put(server.server_port)
        server.serve_forever()


def agent(port, tenant):
    with suppress(spanledger.BudgetExhausted), spanledger.turn("agent", attributes={"tenant.id": tenant}) as turn:
        headers = {"x-tenant": tenant}
        propagate.inject(headers)  # OpenTelemetry's instrumentation for an HTTP client does this for you.
        for _ in range(10):
            ask("gpt-4o", "What shall we look for next?")
            try:
                urlopen(Request(f"http://127.0.0.1:{port}/search", headers=headers)).close()
            except HTTPError as error:
                if error.code != 429:
                    raise
                turn.mark_incomplete("budget_exhausted")  # To this process the refusal is only an HTTP status.
                break
    return turn.report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    options = parser.parse_args()
    spanledger.instrument(budgets=BUDGETS)
    with scripted_unless(options.real, lambda asked: Reply(input=1000, output=100)):
        processes = multiprocessing.get_context("spawn")
        ports = processes.Queue()
        processes.Process(target=serve, args=(ports,), daemon=True).start()
        report = agent(ports.get(timeout=60), "acme")
    (today,) = spanledger.account("daily", "acme").status()
    print(f"The agent's turn: {report.outcome}, {report.usage.model_calls} calls, ${report.usage.cost_usd:.4f}")
    print(f"The tenant today: ${today.used:.4f}")


if __name__ == "__main__":
    main()
