"""Small apps on the real clients, for budgets to act on."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from datetime import datetime

from budget_redis import DEADLINE_S, until
from calling import client_of
from scripted_provider import Reply

import spanledger
from spanledger import BudgetExhausted
from spanledger._operations import state

HELLO = [{"role": "user", "content": "Hello"}]
QUESTION = {"messages": HELLO}
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]


class Clock:
    def __init__(self):
        self.set("2031-01-31T10:00:00")

    def __call__(self):
        return self.now

    def set(self, utc):
        self.now = datetime.fromisoformat(f"{utc}Z").timestamp()


def ask(client, **options):
    return client.chat.completions.create(**{"model": "gpt-4o", "messages": HELLO, **options})


def goes_through(client, attributes=None, budget=None, conversation_id=None, **options):
    """Whether one call, in a turn of its own, was let through."""
    try:
        with spanledger.turn(attributes=attributes, budget=budget, conversation_id=conversation_id):
            ask(client, **options)
    except BudgetExhausted:
        return False
    return True


def tool_loop(client, search=lambda: "found", messages=None, **options):
    messages = list(HELLO) if messages is None else messages
    while (message := ask(client, messages=messages, tools=TOOLS, **options).choices[0].message).tool_calls:
        messages.append(message.model_dump(exclude_none=True))
        messages += [{"role": "tool", "tool_call_id": call.id, "content": search()} for call in message.tool_calls]
    return message.content


def model(name="gpt-4o", **options):
    from langchain_openai import ChatOpenAI

    # By default it shares one async client among all models, whose connections would outlive a test's event loop.
    http = client_of("openai", is_async=True)._client
    return ChatOpenAI(**{"model": name, "max_retries": 0, "http_async_client": http, **options})


def as_tool(search):
    from langchain_core.tools import tool

    return tool("search", description="Look something up.")(search)


def agent(search=lambda: "found", **options):
    from langchain.agents import create_agent

    return create_agent(model(), [as_tool(search)], **options)


def alerts(traces):
    """Once the store has answered, as no call waits for a budget that only alerts."""
    if runtime := state.existing():
        runtime.store.flush()
    return [span["budget.state"] for span in traces.of("budget")]


def warnings(caplog, logger="spanledger"):
    """The budgets' alerts are not among them, as those have the logger `spanledger.alerts`."""
    records = [record for record in caplog.records if record.name == logger]
    return [record.getMessage() for record in records if record.levelname == "WARNING"]


def in_threads(count, work):
    """The results of `count` runs at once, each in a copy of the caller's context. A refusal is a result too."""

    def run():
        try:
            return work()
        except BudgetExhausted as refusal:
            return refusal

    with ThreadPoolExecutor(count) as pool:
        return [done.result() for done in [pool.submit(copy_context().run, run) for _ in range(count)]]


@contextmanager
def in_flight(provider, call, **reply):
    """Runs `call` in a thread, with the provider holding back its reply until the block ends."""
    release, before = threading.Event(), len(provider.bill)
    provider.play(Reply(wait=lambda: release.wait(DEADLINE_S), **reply))
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(copy_context().run, call)
        try:
            until(lambda: len(provider.bill) > before or done.done())
            yield
        finally:
            release.set()
        done.result()
