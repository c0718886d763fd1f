"""The jobs that the tests of Celery and RQ give to their workers."""

import os
import signal

import requests

import spanledger

FOLDER = os.path.dirname(__file__)

if os.environ.get("JOBS_CALL_INSTRUMENT"):
    spanledger.instrument()


def ask(question="Hello", **options):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}], "max_tokens": 100, **options}
    response = requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
    response.raise_for_status()
    return response.json()["choices"][0]["message"]


def calls(count, question="Hello"):
    for _ in range(count):
        ask(question)
    return count


def ask_with_pid():
    """Tell the provider which process to kill."""
    ask(f"kill {os.getpid()}")


def kill_the_asker(asked):
    """Kill the process that has called `ask_with_pid`, which is a worker of the test's own."""
    os.kill(int(asked.question.removeprefix("kill ")), signal.SIGKILL)


def tool_loop(tool):
    """Run a hand-written loop of two calls, with no `turn()`, around `tool()`."""
    tools = [{"type": "function", "function": {"name": "research", "parameters": {}}}]
    messages = [{"role": "user", "content": "Go"}]
    while True:
        reply = ask(messages=messages, tools=tools)
        if not reply.get("tool_calls"):
            return
        research(tool)
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Done"}]


def research(tool):
    tool()
