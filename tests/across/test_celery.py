"""A turn that hands work to Celery's workers."""

import os
import threading
from contextlib import ExitStack, suppress
from datetime import UTC, datetime

import pytest
import queue_jobs
from budget_redis import DEADLINE_S, RedisServer, until
from cli_apps import SCRIPTS, SPANLEDGER, app, plainly
from scripted_provider import Reply, ScriptedProvider, agent_script
from tracing import Traces

import spanledger

pytestmark = [pytest.mark.integration, pytest.mark.skipif(os.name != "posix", reason="needs fork")]

RUN = (SPANLEDGER, "run", "--quiet")
# Each worker has a queue of its name. Between them they are started in all three ways, and in none.
WORKERS = {
    "prefork": ((*RUN, "--out", "prefork.jsonl"), ["-c", "2"], {}),
    "solo": ((), ["-P", "solo"], {"JOBS_CALL_INSTRUMENT": "1"}),
    "threads": ((SCRIPTS / "opentelemetry-instrument",), ["-P", "threads", "-c", "4"], {}),
    "gevent": (RUN, ["-P", "gevent", "-c", "4"], {}),
    "untraced": ((), ["-P", "solo"], {}),
}
TRACED = ["prefork", "solo", "threads", "gevent"]


class Fleet:
    """The broker, the store, the provider and the workers, which the tests share."""

    def __init__(self, stack, folder):
        self.folder = folder
        self.redis = stack.enter_context(RedisServer())
        self.provider = stack.enter_context(ScriptedProvider())
        self.env = {**self.provider.environment, "JOBS_BROKER": self.redis.url.removesuffix("0") + "1"}
        self.env |= {"SPANLEDGER_STORE_URL": self.redis.url, "SPANLEDGER_SPAN_ATTRIBUTES": "tenant.id"}

        self.tasks = pytest.importorskip("celery_tasks")
        self.tasks.app.conf.update(broker_url=self.env["JOBS_BROKER"], result_backend=self.env["JOBS_BROKER"])
        for queue in WORKERS:
            stack.enter_context(self.worker(queue, *WORKERS[queue]))

    def worker(self, queue, launcher, options, env):
        return self.tasks.worker(launcher, queue, *options, env=self.env | env, folder=self.folder)


@pytest.fixture(scope="module")
def _fleet(tmp_path_factory):
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("celery"))


@pytest.fixture
def fleet(_fleet, monkeypatch):
    for name, value in _fleet.env.items():
        monkeypatch.setenv(name, value)
    _fleet.provider.bill.clear()
    _fleet.provider.script = agent_script()
    return _fleet


@pytest.fixture
def tasks(fleet):
    spanledger.instrument()
    return fleet.tasks


def in_turn(work, cap=100, tenant="acme"):
    """Return the report of a turn that does the work under a cap, and swallows a refusal."""
    budget = spanledger.Budget(model_calls=cap, action="stop")
    block = spanledger.turn("caller", attributes={"tenant.id": tenant}, budget=budget)
    with block as turn, suppress(spanledger.BudgetExhausted):
        work()
    return turn.report


def figures(report):
    return report.usage.model_calls, report.usage.exact, report.outcome


@pytest.mark.parametrize("queue", TRACED)
def test_a_group_of_tasks_shares_its_turns_cap(fleet, tasks, queue):
    from celery import group

    jobs = group(tasks.calls.si(2).set(queue=queue) for _ in range(3))
    report = in_turn(lambda: jobs().get(DEADLINE_S, propagate=False), cap=4)

    assert figures(report) == (4, True, "incomplete")
    assert len(fleet.provider.bill) == 4


@pytest.mark.parametrize("queue", TRACED)
def test_two_tenants_through_one_worker_are_each_billed_for_their_own_tasks(fleet, queue):
    spanledger.instrument(budgets=[spanledger.Budget(name=queue, per="tenant.id", window="day", model_calls=50)])
    both_have_queued = threading.Barrier(2)
    reports = {}

    def serve(tenant, count):
        def work():
            result = fleet.tasks.calls.apply_async([count], queue=queue)
            both_have_queued.wait(DEADLINE_S)
            until(result.ready)

        reports[tenant] = in_turn(work, tenant=tenant)

    threads = [threading.Thread(target=serve, args=each) for each in [("acme", 2), ("globex", 3)]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    fleet.tasks.calls.apply_async([1], queue=queue).get(DEADLINE_S)  # This one is nobody's.

    assert figures(reports["acme"]) == (2, True, "completed")
    assert figures(reports["globex"]) == (3, True, "completed")
    assert [used(queue, tenant) for tenant in ("acme", "globex")] == [2, 3]
    assert len(fleet.provider.bill) == 6


def used(budget, tenant):
    (limit,) = spanledger.account(budget, tenant).status()
    return limit.used


def canvases(tasks):
    """Return ways to make three calls in tasks, of which workers publish some."""
    from celery import chord, group

    one = tasks.calls.si(1)
    return {
        "chain": lambda: (one | one | one)(),
        "chain after an open loop": lambda: (tasks.extract.si() | one | one)(),
        "chain into a group": lambda: (one | group(one.clone(), one.clone()))(),
        "chord": lambda: chord([one.clone(), one.clone()])(one.clone()),
        "retries": tasks.retries.delay,
        "replacement": tasks.replaces_itself.delay,
    }


@pytest.mark.parametrize(
    "name", ["chain", "chain after an open loop", "chain into a group", "chord", "retries", "replacement"]
)
def test_tasks_that_a_worker_publishes_stay_in_the_first_callers_turn(fleet, tasks, name):
    report = in_turn(lambda: canvases(tasks)[name]().get(DEADLINE_S))

    assert figures(report) == (3, True, "completed")
    assert len(fleet.provider.bill) == 3


@pytest.mark.parametrize("name", ["chain", "chord", "retries"])
def test_a_refusal_on_the_way_leaves_the_turn_exact_and_incomplete(fleet, tasks, name):
    report = in_turn(lambda: canvases(tasks)[name]().get(DEADLINE_S, propagate=False), cap=1)

    assert figures(report) == (1, True, "incomplete")
    assert len(fleet.provider.bill) == 1


def test_a_task_that_queues_another_passes_the_turn_on(tasks):
    def caller_waits():
        other = tasks.queues_another.delay(waits=False).get(DEADLINE_S)
        tasks.app.AsyncResult(other).get(DEADLINE_S)

    assert figures(in_turn(caller_waits)) == (2, True, "completed")
    assert figures(in_turn(lambda: tasks.queues_another.delay(waits=True).get(DEADLINE_S))) == (2, True, "completed")


@pytest.mark.parametrize("way", ["get", "ready", "state", "join", "later step", "task that waits"])
def test_a_turn_that_waits_for_an_untraced_worker_is_not_exact(tasks, way):
    from celery import group

    untraced = tasks.calls.si(1).set(queue="untraced")

    def poll_state():
        result = untraced.delay()
        until(lambda: result.state == "SUCCESS")

    ways = {
        "get": lambda: untraced.delay().get(DEADLINE_S),
        "ready": lambda: until(untraced.delay().ready),
        "state": poll_state,
        "join": lambda: group(untraced)().get(DEADLINE_S),
        "later step": lambda: (tasks.calls.si(1) | untraced)().get(DEADLINE_S),
        "task that waits": lambda: tasks.queues_another.delay(waits=True, queue="untraced").get(DEADLINE_S),
    }
    report = in_turn(ways[way])

    assert report.handoff_gaps == ("unacknowledged",)
    assert not report.usage.exact


@pytest.mark.parametrize("queue", ["prefork", "untraced"])
def test_a_task_that_nobody_waits_for_withdraws_exact_only_by_a_call_that_is_known_to_be_in_flight(fleet, tasks, queue):
    has_ended = threading.Event()
    fleet.provider.play(Reply(wait=lambda: has_ended.wait(DEADLINE_S)))

    with spanledger.turn("sign up") as turn:
        result = tasks.calls.apply_async([1], queue=queue)
        until(lambda: fleet.provider.bill)
        until(lambda: queue == "untraced" or turn.report.usage.model_calls)
        assert result.state == "PENDING"
    has_ended.set()

    assert turn.report.handoff_gaps == (() if queue == "untraced" else ("still_running",))
    assert turn.report.usage.exact == (queue == "untraced")
    assert figures(in_turn(lambda: result.get(DEADLINE_S))) == (0, True, "completed")  # The task is another turn's.


def test_a_worker_that_is_killed_in_mid_call_leaves_the_turn_not_exact(fleet, tasks):
    fleet.provider.play(Reply(wait=lambda: queue_jobs.kill_the_asker(fleet.provider.requests[-1])))

    report = in_turn(lambda: tasks.ask_with_pid.delay().get(DEADLINE_S, propagate=False))

    assert report.handoff_gaps == ("still_running",)
    assert not report.usage.exact


def test_a_store_that_fails_during_a_task_leaves_the_turn_not_exact(fleet, monkeypatch, swallowed_faults):
    with RedisServer() as store:
        monkeypatch.setenv("SPANLEDGER_STORE_URL", store.url)
        spanledger.instrument()
        fleet.provider.play(Reply(wait=store.stop))
        env = {"SPANLEDGER_STORE_URL": store.url}
        with fleet.worker("fragile", RUN, ["-P", "solo"], env):
            report = in_turn(lambda: fleet.tasks.calls.apply_async([1], queue="fragile").get(DEADLINE_S))
        spanledger.uninstrument()
    swallowed_faults.pop("reach the budget store", None)

    assert report.handoff_gaps == ("outage",)
    assert len(fleet.provider.bill) == 1


def test_with_no_named_store_only_a_turn_that_waits_is_not_exact(fleet, tmp_path, monkeypatch):
    monkeypatch.delenv("SPANLEDGER_STORE_URL")
    source = """
        import celery_tasks, pathlib, spanledger
        with spanledger.turn("queues") as turn:
            celery_tasks.calls.delay(0)
        print(turn.report.usage.exact)
        with spanledger.turn("waits") as turn:
            celery_tasks.calls.delay(1).get(60)
        print(*turn.report.handoff_gaps)
        print([file.name for file in pathlib.Path("temp").rglob("*") if b"handoff:" in read(file)])
    """
    reading = "read = lambda file: file.read_bytes() if file.is_file() else b''"
    (tmp_path / "temp").mkdir()
    env = {"PYTHONPATH": queue_jobs.FOLDER, "TMPDIR": str(tmp_path / "temp")}
    ended = plainly(*RUN, *app(tmp_path, reading, source), cwd=tmp_path, env=env)

    assert ended.out.splitlines() == ["True", "no_shared_store", "[]"], ended.err


def test_a_worker_that_is_the_apps_child_needs_no_named_store(fleet, tmp_path, monkeypatch):
    monkeypatch.delenv("SPANLEDGER_STORE_URL")
    source = """
        import celery_tasks, pathlib, spanledger
        spanledger.instrument()
        with celery_tasks.worker((), "child", "-P", "solo", env={}, folder=pathlib.Path()):
            with spanledger.turn("caller", budget=spanledger.Budget(model_calls=2, action="stop")) as turn:
                celery_tasks.calls.apply_async([3], queue="child").get(60, propagate=False)
        print(turn.report.usage.model_calls, turn.report.usage.exact, turn.report.outcome)
    """
    ended = plainly(*app(tmp_path, source), cwd=tmp_path, env={"PYTHONPATH": queue_jobs.FOLDER})

    assert ended.out == "2 True incomplete\n", ended.err


@pytest.mark.parametrize("name", ["chain", "chord", "retries"])
def test_an_eager_task_is_in_its_turn_with_no_store(fleet, monkeypatch, name):
    monkeypatch.setenv("SPANLEDGER_STORE_URL", "memory")
    monkeypatch.setitem(fleet.tasks.app.conf, "task_always_eager", True)
    spanledger.instrument()

    report = in_turn(lambda: canvases(fleet.tasks)[name]().get())

    assert figures(report) == (3, True, "completed")


def test_a_hand_written_loop_has_its_tasks_calls_in_its_trace_and_totals(fleet):
    traces = Traces()
    traces.instrument()
    queue_jobs.tool_loop(lambda: fleet.tasks.calls.delay(2).get(DEADLINE_S))

    (turn,) = [span for span in traces.spans if span.get("kind") == "turn"]
    assert turn["total.model_calls"] == len(fleet.provider.bill) == 4
    assert turn["total.exact"]
    trace_id = f"{turn.raw.context.trace_id:032x}"
    until(lambda: (fleet.folder / "prefork.jsonl").read_text().count(f'"{trace_id}"') == 2)


def test_a_task_draws_on_the_tenant_of_a_request_that_has_no_turn(fleet):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    spanledger.instrument(budgets=[spanledger.Budget(name="web", per="tenant.id", window="day", model_calls=50)])
    web = FastAPI()
    web.add_middleware(spanledger.asgi.BudgetMiddleware, attributes=lambda scope: {"tenant.id": "initech"})
    web.get("/")(lambda: fleet.tasks.calls.apply_async([2], queue="web").id)

    config = fleet.folder / "web.toml"
    config.write_text('[[budget]]\nname = "web"\nper = "tenant.id"\nwindow = "day"\nmodel_calls = 50\n')
    with fleet.worker("web", (*RUN, "--config", config), ["-P", "solo"], {}):
        fleet.tasks.app.AsyncResult(TestClient(web).get("/").json()).get(DEADLINE_S)

    assert used("web", "initech") == 2


def test_a_message_has_only_an_id_and_a_trace_context_and_only_if_it_is_a_turns(fleet):
    Traces().instrument()
    outside = fleet.tasks.headers.delay().get(DEADLINE_S) or {}
    with spanledger.turn("caller", attributes={"tenant.id": "acme"}):
        inside = fleet.tasks.headers.delay().get(DEADLINE_S)

    assert inside.keys() - outside.keys() == {"spanledger-handoff", "traceparent"}
    assert "acme" not in str(inside)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_a_refusal_keeps_its_fields_in_a_stored_result(fleet, serializer):
    from celery.backends.redis import RedisBackend

    spanledger.instrument()
    fields = {"budget": "daily", "per": "tenant.id", "key": "acme", "dimension": "cost_usd", "used": 2.5, "max": 2}
    fields |= {"cause": "reserved", "resets_at": datetime(2030, 1, 2, tzinfo=UTC)}
    error = spanledger.BudgetExhausted("The budget is spent.", **fields)
    backend = RedisBackend(url=fleet.env["JOBS_BROKER"], app=fleet.tasks.app, serializer=serializer)
    backend.mark_as_failure(serializer, error)
    spanledger.uninstrument()

    crossed = backend.get_task_meta(serializer)["result"]
    assert type(crossed) is spanledger.BudgetExhausted
    assert {name: getattr(crossed, name) for name in fields} == fields
    assert crossed.args == error.args == ("The budget is spent.",)


def test_a_caller_catches_its_tasks_refusal(tasks):
    budget = spanledger.Budget(name="small", model_calls=1, action="stop")
    with spanledger.turn("caller", budget=budget), pytest.raises(spanledger.BudgetExhausted) as caught:
        tasks.calls.delay(2).get(DEADLINE_S)

    assert (caught.value.budget, caught.value.used, caught.value.max) == ("small", 1, 1)
