"""What the tests of Ray and Spark share: the drivers' common source, and a run that is held against its bill."""

import json
import os
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from cli_apps import NO_EXPORT, SCRIPTS, SPANLEDGER, app, started
from cli_collector import collector
from scripted_provider import Reply, ScriptedProvider

DEADLINE_S = 600  # Only a hang reaches it.
INPUT_TOKENS = 100
# Each process finds this path in its own working folder. So a worker cannot see its driver's files, as on another
# machine, and the tests need no privileges.
ONLY_HERE = "/proc/self/cwd"

DRIVER = """
import json, os, sys, threading, requests, spanledger
URL = os.environ["OPENAI_BASE_URL"]

def post(label, **fields):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": label}], "max_tokens": 10, **fields}
    return requests.post(URL + "/chat/completions", json=body).json()["choices"][0]["message"]

def ask(label):
    try:
        return post(label)["content"]
    except spanledger.BudgetExhausted:
        return "refused"

def tell(name, value):
    sys.stdout.write(f"TOLD {json.dumps([name, value])}\\n")

def in_turn(name, work):
    "Run `work(name)` in a turn whose tenant has the same name."
    with spanledger.turn(name, attributes={"tenant.id": name}) as turn:
        result = work(name)
    tell(name, {**turn.report.to_dict(), "result": result})

def at_once(work, *names):
    threads = [threading.Thread(target=in_turn, args=(name, work)) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

def in_a_loop(name, work):
    "Run `work(name)` as the tool of a hand-written loop, with no `turn()`."
    tools = [{"type": "function", "function": {"name": "search", "parameters": {}}}]
    def search():
        return work(name)
    messages = [{"role": "user", "content": name}]
    while (reply := post(name, messages=messages, tools=tools)).get("tool_calls"):
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": str(search())}]
"""


class Run(NamedTuple):
    code: int
    err: str  # all that was printed, without line breaks
    told: dict  # what the driver has told, by name
    billed: Counter  # the provider's calls, by their label
    metered: int  # the calls whose tokens have reached the collector's metrics
    spans: list  # the names of the spans that have reached the collector

    def turn(self, name):
        """Return a turn's calls, whether they are exact, and the calls that were billed under its name."""
        usage = self.told[name]["usage"]
        return usage["model_calls"], usage["exact"], self.billed[name]


def clean_environ():
    """Return the environment without the settings and keys of whoever runs the tests."""
    kept = ("PATH", "JAVA_HOME", "LANG", "XDG_STATE_HOME")
    return {name: os.environ[name] for name in kept if name in os.environ}


def _script(asked):
    tools = asked.tools[:1] if asked.rounds == 0 else []
    return Reply(tools=tools, input=INPUT_TOKENS, output=10)


def drive(directory, *parts, way="run", options=(), env=None):
    """Run a driver in one of the three ways of starting."""
    launcher = {"run": (SPANLEDGER, "run", *options), "instrument": ()}.get(way, (SCRIPTS / way,))
    command = (*launcher, *app(directory, DRIVER, *parts))
    (directory / "tmp").mkdir(exist_ok=True)

    with ScriptedProvider(_script) as provider, collector() as received:
        exporting = received.environment if way == "run" else NO_EXPORT
        environ = clean_environ() | provider.environment | exporting | (env or {})
        with _only(environ, *command, cwd=directory) as process:
            out, err = process.communicate(timeout=DEADLINE_S)

    printed = " ".join(f"{out} {err}".split())
    assert process.returncode in (0, 3), out + err
    assert "spanledger: could not" not in printed, out + err
    return Run(
        code=process.returncode,
        err=printed,
        told=dict(map(json.loads, re.findall(r"^TOLD (.*)", out, re.MULTILINE))),
        billed=Counter(asked.messages[0]["content"] for asked in provider.requests),
        metered=sum(received.input_tokens().values()) // INPUT_TOKENS,
        spans=received.span_names,
    )


@contextmanager
def serving(directory, *command, env):
    """Run a part of a standing cluster, which knows nothing of spanledger's settings."""
    with (
        open(directory / "cluster.log", "a") as log,
        _only(clean_environ() | env, *command, cwd=directory, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        yield process
        process.terminate()
        process.wait(DEADLINE_S)


def _only(environ, *command, **options):
    """Start a command with no other variables than these."""
    assignments = [f"{name}={value}" for name, value in environ.items()]
    return started("env", "-i", "PYTHONUNBUFFERED=1", *assignments, *command, **options)
