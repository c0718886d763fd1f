"""Starts the real command on small apps, and reads what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

SCRIPTS = Path(sys.executable).parent
SPANLEDGER = str(SCRIPTS / "spanledger")
DEADLINE_S = 90  # Only a hang reaches it.

CLIENT = """
import openai
client = openai.OpenAI(max_retries=0)
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {}}}]

def ask(question="Hello", **options):
    return client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": question}], **options)
"""

# A client that loads quickly, for tests that start many processes.
CALLS = """
import os, requests, spanledger

def calls(count):
    "Return how many were let through."
    served = 0
    for _ in range(count):
        try:
            body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100}
            requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body).raise_for_status()
            served += 1
        except spanledger.BudgetExhausted:
            pass
    return served
"""
NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
WAYS = ("run", "opentelemetry-instrument", "instrument")


class Ended(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        """The lines of stderr, without their padding."""
        return [" ".join(line.split()) for line in self.err.splitlines()]

    def without_alerts(self):
        """The same, less the lines that the budgets' alerts have left on stderr."""
        lines = self.err.splitlines(keepends=True)
        return self._replace(err="".join(line for line in lines if not line.startswith("spanledger: Budget ")))


def app(directory, *parts, name="app.py"):
    """The command that runs these pieces of source."""
    (directory / name).write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return [sys.executable, str(directory / name)]


@contextmanager
def started(*command, env=None, **options):
    """In a process group of its own, which does not outlive the test."""
    environ = {**os.environ, "COLUMNS": "100", "PYTHONUNBUFFERED": "1", **(env or {})}
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "start_new_session": True} | options
    with subprocess.Popen(list(map(str, command)), env=environ, encoding="utf-8", **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None or not (process.stdout is None or process.stdout.closed):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=DEADLINE_S)
    assert "spanledger: could not" not in (err or ""), err
    return Ended(process.returncode, out, err)


def run(*arguments, stdin=None, **options):
    with started(SPANLEDGER, "run", *arguments, **options) as process:
        return finish(process, stdin)


def plainly(*command, **options):
    """Run a command with no launcher."""
    with started(*command, **options) as process:
        return finish(process)


def start_in(way, directory, budget, *parts, env=None):
    """Run an app in one of the three `WAYS`, under a stop budget whose other fields are given."""
    budget = {"action": "stop", **budget}
    if way == "instrument":
        first = f"if __name__ == '__main__':\n    spanledger.instrument(budgets=[spanledger.Budget(**{budget!r})])"
        return plainly(*app(directory, CALLS, first, *parts), cwd=directory, env=env)
    fields = "".join(f"{name} = {json.dumps(value)}\n" for name, value in budget.items())
    (directory / "own.toml").write_text(f"[[budget]]\n{fields}")
    launcher = (SPANLEDGER, "run", "--quiet") if way == "run" else (SCRIPTS / way,)
    env = {"SPANLEDGER_CONFIG": "own.toml", **NO_EXPORT, **(env or {})}
    return plainly(*launcher, *app(directory, CALLS, *parts), cwd=directory, env=env)


def spans_in(path):
    """Each span's attributes, and its `name`, `id`, `parent` and `resource`."""

    def plain(owner):
        values = {item["key"]: item["value"] for item in owner.get("attributes", ())}
        return {
            key.removeprefix("spanledger."): int(value["intValue"]) if "intValue" in value else value.popitem()[1]
            for key, value in values.items()
        }

    return [
        plain(span)
        | {"name": span["name"], "id": span["spanId"], "parent": span.get("parentSpanId")}
        | {"resource": plain(batch["resource"])}
        for line in path.read_text(encoding="utf-8").splitlines()
        for batch in json.loads(line)["resourceSpans"]
        for scope in batch["scopeSpans"]
        for span in scope["spans"]
    ]


def of_kind(spans, kind):
    return [span for span in spans if span.get("kind") == kind]


def named(spans, name):
    (span,) = [span for span in spans if span["name"] == name]
    return span
