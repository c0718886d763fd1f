"""The hand-off itself, through each shared store. A callee is a thread that has no context, only its headers."""

import contextvars
import random
import threading
from contextlib import suppress

import pytest
from budget_apps import alerts, ask, in_flight, in_threads, tool_loop
from budget_redis import DEADLINE_S, until
from scripted_provider import Reply, agent_script
from seeds import each_seed

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._operations import state
from spanledger._recorder.handoffs import HEADER, QUEUED_JOB, REQUEST, Serving, Ticket, hand_off

ACME = {"tenant.id": "acme"}


@pytest.fixture
def sqlite(traces, tmp_path):
    traces.instrument(store_url=f"sqlite:///{tmp_path}/b.db")


def send(kind=REQUEST, *, waits=True):
    """The headers of one piece of work."""
    sent = hand_off(kind)
    sent.wait()
    if waits:
        sent.await_callee()
    return sent.ticket.to_headers()


def serve(headers, work, kind=REQUEST):
    """Do the work as a callee would, which swallows a refusal."""

    def callee():
        with Serving(Ticket.from_headers(headers), kind), suppress(BudgetExhausted):
            work()

    thread = threading.Thread(target=callee, name="spanledger")  # A thread of this name gets no context.
    contextvars.Context().run(thread.start)
    thread.join(DEADLINE_S)


def calls(client, count, **options):
    return lambda: [ask(client, **options) for _ in range(count)]


def test_a_callees_calls_are_in_the_callers_trace_totals_and_tenant(traces, provider, client, shared_url):
    traces.instrument(store_url=shared_url)

    @spanledger.tool
    def research():
        serve(send(), calls(client, 2))
        serve(send(), calls(client, 1, model="gpt-4o-mini"))

    with spanledger.turn("t", attributes=ACME, conversation_id="c1") as turn:
        ask(client)
        research()

    report = turn.report
    assert (report.outcome, report.usage.model_calls, report.usage.exact) == ("completed", 4, True)
    assert report.usage.input_tokens == sum(reply.input for reply in provider.bill)
    assert [usage.model_calls for usage in report.by_model.values()] == [3, 1]
    assert [event.path for event in report.events] == ["1.1", "1.2.1", "1.2.2", "1.2.3"]
    assert len(traces.one("tool_call").children) == 3
    assert {(call["tenant.id"], call["gen_ai.conversation.id"]) for call in traces.of("model_call")} == {("acme", "c1")}
    traces.check_bill(provider)


def test_parallel_callees_share_the_allowance_and_their_refusal_stops_the_turn(traces, provider, client, shared_url):
    traces.instrument(store_url=shared_url, budgets=[Budget(model_calls=6, action="stop")])

    with spanledger.turn("t") as turn:
        ask(client)
        in_threads(4, lambda: serve(send(), calls(client, 5)))

    report = turn.report
    assert len(provider.bill) == report.usage.model_calls == 6
    assert (report.outcome, report.reason, report.usage.exact) == ("incomplete", "budget_exhausted", True)
    assert [(use.used, use.max) for use in report.budgets] == [(6, 6)]
    assert sorted(alerts(traces)) == ["exhausted", "warning"]


def test_the_error_that_a_boundary_makes_of_a_refusal_leaves_the_turn_incomplete(sqlite, client):
    with suppress(OSError), spanledger.turn("t", budget=Budget(model_calls=1, action="stop")) as turn:
        serve(send(), calls(client, 2))
        raise OSError("429")

    report = turn.report
    assert (report.outcome, report.reason, report.error_type) == ("incomplete", "budget_exhausted", "OSError")


def test_a_call_in_flight_at_the_hand_off_is_settled_in_the_store(traces, provider, client, shared_url):
    traces.instrument(store_url=shared_url)

    with spanledger.turn("t", budget=Budget(output_tokens=1000, action="stop")):
        with in_flight(provider, lambda: ask(client, max_tokens=950), output=950):
            headers = send()
        serve(headers, calls(client, 1, max_tokens=100))

    assert len(provider.bill) == 1


def test_a_callee_draws_on_a_tenants_budget_that_only_its_caller_has(sqlite, provider, client):
    daily = Budget(name="daily", per="tenant.id", window="day", model_calls=2, action="stop")

    for tenant in ("acme", "acme", "bolt"):
        with spanledger.turn("t", budget=daily, attributes={"tenant.id": tenant}):
            serve(send(), calls(client, 3))

    assert len(provider.bill) == 4


def test_the_budget_of_a_callees_own_turn_does_not_stop_the_caller(sqlite, provider, client):
    def sub_agent():
        with spanledger.turn("sub", budget=Budget(model_calls=1, action="stop")):
            calls(client, 2)()

    with spanledger.turn("t") as turn:
        serve(send(), sub_agent)

    assert (turn.report.outcome, turn.report.usage.model_calls) == ("completed", 1)


def test_a_callee_that_falls_back_on_another_model_does_not_stop_the_caller(sqlite, provider, client):
    no_big_model = Budget(model_calls=0, action="stop", when={"gen_ai.request.model": "gpt-4o"})

    def fall_back():
        with suppress(BudgetExhausted):
            ask(client)
        ask(client, model="gpt-4o-mini")

    outcomes = []
    for work in (fall_back, calls(client, 1)):
        with spanledger.turn("t", budget=no_big_model) as turn:
            serve(send(), work)
        outcomes.append(turn.report.outcome)

    assert outcomes == ["completed", "incomplete"]


def test_a_callees_loop_that_repeats_a_tool_call_stops_the_callers_turn(traces, provider, client, shared_url):
    traces.instrument(store_url=shared_url)
    provider.script = agent_script(rounds=9)
    with spanledger.turn(budget=Budget(tool_repeats=1, action="stop")) as turn:
        serve(send(), lambda: tool_loop(client))
    assert (len(provider.bill), turn.report.outcome, turn.report.usage.exact) == (3, "incomplete", True)
    assert alerts(traces) == ["warning", "exhausted"]


def test_a_callee_keeps_to_its_callers_calendar(traces, provider, client, shared_url):
    traces.instrument(store_url=shared_url)
    monthly = Budget(
        per="tenant.id", window="month", timezone="Asia/Kolkata", starts_on=15, model_calls=2, action="stop"
    )
    refusals = []
    with spanledger.turn(attributes=ACME, budget=monthly):
        ask(client)
        serve(send(), lambda: refusals.extend(in_threads(1, calls(client, 2))))
    assert (len(provider.bill), f"{refusals[0].resets_at:%d %H:%M}") == (2, "14 18:30")


def test_a_callees_callee_is_in_the_first_turn(sqlite, provider, client):
    def middle():
        ask(client)
        serve(send(), calls(client, 5))

    with spanledger.turn("t", budget=Budget(model_calls=3, action="stop")) as turn:
        serve(send(), middle)

    assert len(provider.bill) == turn.report.usage.model_calls == 3
    assert (turn.report.outcome, turn.report.usage.exact) == ("incomplete", True)


def test_a_callees_loop_is_a_turn_that_ends_with_the_request(sqlite, traces, provider, client):
    provider.script = agent_script(rounds=2)

    with spanledger.turn("t") as turn:
        serve(send(), lambda: tool_loop(client))

    usage = turn.report.usage
    assert (usage.model_calls, usage.tool_calls, usage.tool_rounds, usage.exact) == (3, 2, 2, True)
    assert [span["depth"] for span in traces.of("turn")] == [0, 1]


def test_a_hand_written_loop_with_no_turn_gets_its_callees_calls(sqlite, traces, provider, client):
    provider.script = agent_script()

    def search():
        serve(send(), calls(client, 2))
        return "found"

    tool_loop(client, search)

    turn = traces.one("turn")
    assert (turn["total.model_calls"], turn["total.exact"]) == (4, True)


def test_a_report_of_a_running_turn_has_its_callees_calls(sqlite, client):
    with spanledger.turn("t") as turn:
        serve(send(), calls(client, 2))
        assert (turn.report.usage.model_calls, turn.report.usage.exact) == (2, True)
    assert turn.report.usage.model_calls == 2


def test_the_apps_span_around_a_hand_off_shows_the_same_totals(sqlite, traces, client):
    with traces.tracer.start_as_current_span("request"), spanledger.turn("t"):
        serve(send(), calls(client, 2))

    request = traces.named("request")
    assert (request["total.model_calls"], request["total.exact"], request["total.handoff_gaps"]) == (2, True, ())


def test_a_callee_that_says_nothing_withdraws_exact(sqlite, traces):
    with spanledger.turn("t") as turn:
        send()

    assert (turn.report.usage.exact, turn.report.handoff_gaps) == (False, ("unacknowledged",))
    assert traces.one("turn")["total.handoff_gaps"] == ("unacknowledged",)


def test_a_traced_callee_that_calls_no_model_leaves_the_turn_exact(sqlite):
    with spanledger.turn("t") as turn:
        serve(send(), lambda: None)

    assert turn.report.usage.exact


@pytest.mark.parametrize(("waits", "gaps"), [(True, ("no_shared_store",)), (False, ())])
def test_with_no_shared_store_only_work_that_is_waited_for_withdraws_exact(traces, waits, gaps):
    traces.instrument(store_url="memory")

    with spanledger.turn("t") as turn:
        send(QUEUED_JOB, waits=waits)

    assert turn.report.handoff_gaps == gaps


@pytest.mark.parametrize(("kind", "waits"), [(REQUEST, True), (QUEUED_JOB, False)])
def test_a_call_that_is_still_running_withdraws_exact(sqlite, provider, client, kind, waits):
    turn_has_ended = threading.Event()
    provider.play(Reply(), Reply(wait=lambda: turn_has_ended.wait(DEADLINE_S)))

    with spanledger.turn("t") as turn:
        callee = threading.Thread(target=serve, args=(send(kind, waits=waits), calls(client, 2), kind))
        callee.start()
        until(lambda: len(provider.bill) == 2)
    turn_has_ended.set()
    callee.join()

    assert turn.report.handoff_gaps == ("still_running",)
    assert turn.report.usage.input_tokens == provider.bill[0].input


@pytest.mark.parametrize(("kind", "tenant"), [(REQUEST, None), (QUEUED_JOB, "acme")])
def test_only_a_queued_jobs_ticket_is_good_after_its_turn(sqlite, traces, client, kind, tenant):
    with spanledger.turn("t", attributes=ACME):
        headers = send(kind, waits=False)
    serve(headers, calls(client, 1), kind)

    assert traces.one("model_call").get("tenant.id") == tenant


def test_the_headers_hold_only_ids(sqlite, traces):
    with spanledger.turn("t", attributes=ACME, budget=Budget(cost_usd=5)):
        headers = send(waits=False)

    ids = traces.one("turn").raw.context
    assert headers.pop("traceparent").startswith(f"00-{ids.trace_id:032x}-{ids.span_id:016x}-")
    assert list(headers) == [HEADER]
    assert set(headers[HEADER]) <= set("0123456789abcdef-")


def test_a_forged_ticket_hides_no_spend_and_writes_nothing(traces, provider, client, redis_server):
    traces.instrument(store_url=redis_server.url)
    unsampled = f"00-{'a' * 32}-{'b' * 16}-00"

    serve({HEADER: f"1-{'c' * 32}-1", "traceparent": unsampled}, calls(client, 2))

    traces.check_bill(provider)
    assert redis_server.client.keys() == []


@pytest.mark.parametrize("id_", ["", "1-", f"2-{'c' * 32}-1", f"1-{'c' * 32}-{'9' * 99}", f"1-{'c' * 32}-1\n", b"1", 1])
def test_a_malformed_ticket_is_no_ticket(id_):
    assert Ticket.from_headers({HEADER: id_}) is None


def test_a_request_leaves_only_keys_that_expire(traces, client, redis_server):
    traces.instrument(store_url=redis_server.url)

    with spanledger.turn("t", budget=Budget(model_calls=5)):
        serve(send(), calls(client, 1))
        assert any(":document:handoff%3A1%3A" in key for key in redis_server.client.scan_iter())
        assert all(redis_server.client.ttl(key) > 0 for key in redis_server.client.scan_iter())
    state.current().store.flush()

    assert not any(":document:" in key for key in redis_server.client.scan_iter())
    assert list(state.current().store.scan(None)) == []


def test_a_turn_that_hands_nothing_off_leaves_the_store_alone(traces, client, redis_server):
    traces.instrument(store_url=redis_server.url)

    with spanledger.turn("t", budget=Budget(model_calls=5, action="stop")):
        ask(client)
    state.current().store.flush()

    assert redis_server.client.keys() == []


def test_an_outage_before_a_hand_off_leaves_the_turns_own_cap_as_it_was(traces, provider, client, fragile_redis):
    traces.instrument(store_url=fragile_redis.url)
    fragile_redis.stop()

    with spanledger.turn("t", budget=Budget(model_calls=3, action="stop")) as turn, suppress(BudgetExhausted):
        serve(send(), lambda: None)
        calls(client, 5)()

    assert len(provider.bill) == 3
    assert turn.report.handoff_gaps == ("outage",)


@pytest.mark.parametrize("keeps_its_data", [True, False])
def test_an_outage_that_ends_before_the_turn_still_withdraws_exact(traces, client, fragile_redis, keeps_its_data):
    traces.instrument(store_url=fragile_redis.url)

    def work():
        ask(client)
        if keeps_its_data:
            fragile_redis.client.save()
        fragile_redis.stop()
        ask(client)

    with spanledger.turn("t") as turn:
        serve(send(), work)
        fragile_redis.start()
        until(lambda: not state.current().store._connection.down)

    assert turn.report.handoff_gaps == (("still_running",) if keeps_its_data else ("outage",))


@each_seed(20, quick=2)
def test_a_turn_equals_its_bill_in_any_tree_of_callees(sqlite, provider, client, seed):
    chance = random.Random(seed)
    cap = chance.randint(1, 20)
    wanted = []

    def work(depth):
        for _ in range(chance.randint(1, 3)):
            step = chance.choice(["call", "call", "callee", "callees", "turn"] if depth < 3 else ["call"])
            if step == "call":
                wanted.append(step)
                with suppress(BudgetExhausted):
                    ask(client)
            elif step == "turn":
                with spanledger.turn("inner"):
                    work(depth + 1)
            else:
                in_threads(1 if step == "callee" else 2, lambda: serve(send(), lambda: work(depth + 1)))

    with spanledger.turn("t", budget=Budget(model_calls=cap, action="stop")) as turn:
        work(0)

    report = turn.report
    assert report.usage.model_calls == len(provider.bill) == min(cap, len(wanted))
    assert report.usage.output_tokens == sum(reply.output for reply in provider.bill)
    assert (report.usage.exact, report.completed) == (True, len(wanted) <= cap)
    assert len({event.path for event in report.events}) == len(report.events) == len(provider.bill)
