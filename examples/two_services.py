"""An agent and a search service, in two processes, under the one cap of the agent's turn.

    spanledger run python examples/two_services.py

The agent lists the service in `services`, and the service has no settings at all. The agent keeps asking until its cap
stops it after five calls, two of which are the service's. All five are in its turn and on its tenant's account.
One process starts the other, so they share a store. Services that are started apart need the same SPANLEDGER_STORE_URL.

A scripted provider on loopback plays the model. With `--real` both use OpenAI and your OPENAI_API_KEY.
"""

import argparse
import multiprocessing
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

from openai import OpenAI
from scripted import Reply, scripted_unless

import spanledger
from spanledger import Budget

BUDGETS = [
    Budget(name="request", per="turn", model_calls=5, action="stop"),
    Budget(name="daily", per="tenant.id", window="day", cost_usd=20, action="stop"),
]


def ask(model, text):
    with OpenAI() as client:
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}])


class Search(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(spanledger.BudgetExhausted):  # The agent's turn hears of a refusal all the same.
            ask("gpt-4o-mini", "Rank the results.")
        self.send_response_only(200)
        self.end_headers()


def serve(ports):
    with HTTPServer(("127.0.0.1", 0), Search) as server:
        ports.put(server.server_port)
        server.serve_forever()


def agent(service, tenant):
    with suppress(spanledger.BudgetExhausted), spanledger.turn("agent", attributes={"tenant.id": tenant}) as turn:
        for _ in range(10):
            ask("gpt-4o", "What shall we look for next?")
            with urlopen(f"http://{service}/search") as response:
                response.read()
    return turn.report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use OpenAI instead of the scripted provider")
    options = parser.parse_args()
    with scripted_unless(options.real, lambda asked: Reply(input=1000, output=100)):
        processes = multiprocessing.get_context("spawn")
        ports = processes.Queue()
        processes.Process(target=serve, args=(ports,), daemon=True).start()
        service = f"127.0.0.1:{ports.get(timeout=60)}"

        spanledger.instrument(budgets=BUDGETS, services=[service])
        report = agent(service, "acme")
    (today,) = spanledger.account("daily", "acme").status()
    print(f"The agent's turn: {report.outcome}, {report.usage.model_calls} calls, ${report.usage.cost_usd:.4f}")
    print(f"The tenant today: ${today.used:.4f}")


if __name__ == "__main__":
    main()
