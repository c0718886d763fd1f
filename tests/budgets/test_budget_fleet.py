"""Real processes that share a budget, through each store that can."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from budget_apps import goes_through
from budget_redis import DEADLINE_S, until
from budget_stores import answered, line
from budget_stores import worker as open_worker
from scripted_provider import Reply

from spanledger import Budget
from spanledger._cli.main import main

pytestmark = pytest.mark.slow

SUPPORT = Path(__file__).parents[1] / "support"


@pytest.fixture
def settings(provider, shared_url, tmp_path, monkeypatch):
    """Writes a configuration with one stop budget for everyone, and points every process at it."""

    def write(limit):
        path = tmp_path / "spanledger.toml"
        path.write_text(f'[[budget]]\nper = "all"\naction = "stop"\n{limit}\n[store]\nurl = "{shared_url}"\n')
        monkeypatch.setenv("SPANLEDGER_CONFIG", str(path))

    return write


@pytest.fixture
def stored(shared_url):
    """Gives the budget's counter, as a worker that has spent nothing finds it."""
    onlooker = open_worker(shared_url)

    def read():
        answered(onlooker.refresh, [seen := line(onlooker, Budget(name="all", per="all", tokens=1))])
        return seen.counter

    return read


@pytest.fixture
def python():
    with ExitStack() as stack:

        def start(*arguments):
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=environment, **pipes))
            stack.callback(process.kill)
            return process

        yield start


def set_off(workers):
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * len(workers)
    for worker in workers:
        print(file=worker.stdin, flush=True)


def test_four_processes_of_eight_threads_are_billed_exactly_the_limit(provider, stored, settings, python):
    everyone = threading.Barrier(32, timeout=DEADLINE_S)  # No thread has an answer until each has a call in flight.
    provider.play(*[Reply(wait=everyone.wait)] * 32)
    settings("model_calls = 100")
    workers = [python(SUPPORT / "budget_worker.py", "8") for _ in range(4)]
    set_off(workers)
    results = [json.loads(worker.communicate(timeout=DEADLINE_S)[0]) for worker in workers]
    assert [result["faults"] for result in results] == [{}] * 4
    assert len(provider.bill) == stored().used.model_calls == 100
    assert sorted(state for result in results for state in result["alerts"]) == ["exhausted", "warning"]
    assert stored().used.input_tokens == sum(reply.input for reply in provider.bill)


def test_a_reservation_lasts_while_its_worker_lives_and_expires_once_it_is_killed(
    provider, client, traces, stored, settings, python
):
    release = threading.Event()
    provider.play(Reply(wait=lambda: release.wait(DEADLINE_S)))
    settings("output_tokens = 150")
    traces.instrument(max_wait=0)
    worker = python(SUPPORT / "budget_worker.py", "1", "1.5")
    set_off([worker])
    until(lambda: any(stored().reserved_elsewhere))
    first_lease_ends = time.time() + 1.5
    until(lambda: time.time() > first_lease_ends)
    until(lambda: not goes_through(client, max_tokens=100))
    worker.kill()
    until(lambda: goes_through(client, max_tokens=100))
    release.set()
    assert not any(stored().reserved_elsewhere)


LAST_ACT = """
import asyncio, openai, spanledger
spanledger.instrument()
hello = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 100}
asyncio.run(openai.AsyncOpenAI().chat.completions.create(**hello))
left_open = openai.OpenAI().chat.completions.create(**hello, stream=True)
"""


def test_a_worker_settles_everything_as_it_exits(provider, stored, settings, python):
    provider.script = lambda asked: Reply(input=5000)
    settings("tokens = 100000")
    assert python("-c", LAST_ACT).wait(DEADLINE_S) == 0
    assert not any(stored().reserved_elsewhere)
    assert stored().used.input_tokens == 10_000  # The open stream is estimated, by the same prompt's count.


FORKS = """
import os, openai, spanledger
spanledger.instrument()
def call():
    openai.OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hello"}])
call()
for _ in range(2):
    if os.fork() == 0:
        call()
        os._exit(0)
    assert os.wait()[1] == 0
call()
"""


def test_forked_workers_count_their_own_calls_and_not_their_parents_again(provider, stored, settings, python):
    settings("model_calls = 4")
    assert python("-c", FORKS).wait(DEADLINE_S) == 0
    assert len(provider.bill) == stored().used.model_calls == 4


WAITS_FOR_THE_OPERATOR = """
import sys, openai, spanledger
from budget_apps import goes_through
spanledger.instrument()
while sys.stdin.readline():
    print(sum(goes_through(openai.OpenAI()) for _ in range(5)), flush=True)
"""


def test_a_change_reaches_living_workers_by_their_next_call(settings, python):
    settings("model_calls = 2")
    workers = [python("-c", WAITS_FOR_THE_OPERATOR) for _ in range(2)]

    def served():
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return sum(int(worker.stdout.readline()) for worker in workers)

    seen = [served()]
    for command in ("set all model_calls=9", "reset all", "clear all", "reset all"):
        assert main(["budgets", *command.split()]) == 0
        seen.append(served())
    assert seen == [2, 7, 9, 0, 2]
