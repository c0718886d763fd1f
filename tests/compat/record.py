"""Records a sample of each stored format. Run it with the Python of a release that is to be frozen:

    PYTHONPATH=tests/support RELEASE/bin/python tests/compat/record.py tests/compat/FOLDER

With `sqlite` after the folder, it adds only the SQLite file. It needs the OpenAI client, redis-py and redis-server.
Samples that have been recorded are never changed.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import openai
from budget_redis import RedisServer
from cli_apps import SPANLEDGER
from scripted_provider import Reply, ScriptedProvider

import spanledger

CONFIG = """version = 1
on_exhausted = "stop"
require_usage = false
stream_usage = true

[[budget]]
tool_rounds = 5

[[budget]]
name = "per tenant"
per = "tenant.id"
cost_usd = 0.05
model_calls = 8
warn_at = 0.375
keep_back = 0.125
action = "stop"

[[budget]]
per = "all"
window = "month"
tokens = 1_000_000

[prices."house-model"]
input_mtok = 1.5
output_mtok = 6
cache_read_mtok = 0.15

[store]
url = "redis://127.0.0.1:1/0"
on_outage = "refuse"
"""
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": {}}}]
REPLIES = [
    Reply(tools=["refund"], input=1000, output=100, cached=400),
    Reply(input=200, output=20),
    Reply(status=429, headers={"retry-after": "1.5"}),
    Reply(reports_usage=False),
    Reply(input=300, output=30),
]


def app(folder):
    client, errors = openai.OpenAI(max_retries=0), []

    def ask(model="gpt-4o", **options):
        return client.chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}], **options)

    @spanledger.tool
    def refund():
        spanledger.add_receipt("refund-7")
        spanledger.set_effects("confirmed")
        ask("house-model")
        ask()

    budget = spanledger.Budget(model_calls=2, action="stop")
    try:
        with spanledger.turn("support", attributes={"tenant.id": "acme/eu 1"}):
            ask(tools=TOOLS)
            refund()
    except openai.RateLimitError as error:
        errors.append(error)
    try:
        with spanledger.turn("digest", attributes={"tenant.id": "initech"}, budget=budget):
            ask(), ask("unknown-model"), ask()
    except spanledger.BudgetExhausted as error:
        errors.append(error)
    with spanledger.turn("greeting", attributes={"tenant.id": "initech"}):
        ask()

    reports = [spanledger.report_of(error) for error in errors]
    (folder / "reports.pickle").write_bytes(pickle.dumps((reports, errors[1], budget)))
    write_json(folder / "turn_reports.json", [report.to_dict() for report in reports])
    (folder / "failure_facts.jsonl").write_text("".join(f"{report.failure.to_json()}\n" for report in reports))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record(folder):
    folder.mkdir()
    config, trace = folder / "config.toml", folder / "trace.jsonl"
    config.write_text(CONFIG)
    with ScriptedProvider() as provider, RedisServer() as redis:

        def dump():
            write_json(folder / "redis.json", {key: redis.client.hgetall(key) for key in sorted(redis.client.keys())})

        provider.play(*REPLIES, Reply(input=50, output=5, wait=dump))  # while the last call has its reservation
        environ = os.environ | provider.environment | {"SPANLEDGER_STORE_URL": redis.url}
        command = [SPANLEDGER, "run", "--config", config, "--out", trace, sys.executable, __file__, folder, "app"]
        subprocess.run(command, env=environ, check=True)
    report = subprocess.check_output([SPANLEDGER, "report", "--json", "--by", "tenant.id", trace])
    write_json(folder / "trace_report.json", json.loads(report))
    record_sqlite(folder)


def record_sqlite(folder):
    """The file is copied with its -wal while the last call has its reservation, as a killed worker leaves it."""
    with ScriptedProvider() as provider, TemporaryDirectory() as scratch:
        url = f"sqlite:///{scratch}/budgets.db"
        config = folder / "config.toml"

        def copy():
            limit = ["budgets", "set", "--store", url, "per tenant", "initech", "model_calls=20"]
            subprocess.run([SPANLEDGER, *limit], check=True)
            write_json(folder / "budgets.json", json.loads(subprocess.check_output(listing)))
            for name in ("budgets.db", "budgets.db-wal"):
                shutil.copy(Path(scratch, name), folder)

        listing = [SPANLEDGER, "budgets", "list", "--json", "--store", url]
        provider.play(*REPLIES, Reply(input=50, output=5, wait=copy))
        environ = os.environ | provider.environment | {"SPANLEDGER_STORE_URL": url}
        command = [SPANLEDGER, "run", "--config", config, sys.executable, __file__, scratch, "app"]
        subprocess.run(command, env=environ, check=True)


if __name__ == "__main__":
    jobs = {"all": record, "sqlite": record_sqlite, "app": app}
    jobs[sys.argv[2] if sys.argv[2:] else "all"](Path(sys.argv[1]))
