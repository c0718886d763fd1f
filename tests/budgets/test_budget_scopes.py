"""Whose spend a budget counts, and for how long. Each test runs on every store."""

import pytest
from budget_apps import QUESTION, agent, alerts, ask, goes_through, in_flight, model, warnings
from opentelemetry import baggage, context
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON
from scripted_provider import agent_script

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets import counters

ACME, ZENITH = {"tenant.id": "acme"}, {"tenant.id": "zenith"}


def one_call(**options):
    return Budget(model_calls=1, action="stop", **options)


def test_per_all_is_shared_by_turns_and_lone_calls(client, limit):
    limit(Budget(model_calls=2, action="stop", per="all"))
    ask(client)
    assert [goes_through(client, ACME), goes_through(client, ZENITH)] == [True, False]


@pytest.mark.parametrize("sampler", [ALWAYS_ON, ALWAYS_OFF])
def test_per_trace_is_shared_by_the_turns_of_one_request(client, traces, limit, sampler):
    limit(one_call(per="trace"), sampler=sampler)
    for _ in range(2):
        with traces.tracer.start_as_current_span("request"):
            assert [goes_through(client), goes_through(client)] == [True, False]


def test_per_trace_without_a_tracer_provider_is_per_turn(client):
    spanledger.instrument(budgets=[one_call(per="trace")])
    for _ in range(2):
        with spanledger.turn():
            assert [goes_through(client), goes_through(client)] == [True, False]


def test_per_conversation_follows_the_id_of_a_turn_or_a_langgraph_thread(client, limit):
    limit(one_call(per="conversation"))
    assert [goes_through(client, conversation_id=name) for name in "aba"] == [True, True, False]
    agent().invoke(QUESTION, {"configurable": {"thread_id": "c"}})
    with pytest.raises(BudgetExhausted) as refused:
        agent().invoke(QUESTION, {"configurable": {"thread_id": "b"}})
    assert refused.value.key == "b"
    assert not goes_through(client, conversation_id="c")


def test_sub_agents_with_threads_of_their_own_draw_on_the_conversation_above(provider, client, limit):
    limit(Budget(model_calls=2, action="stop", per="conversation"))
    with spanledger.turn(conversation_id="main"):
        assert [goes_through(client, conversation_id=name) for name in "abc"] == [True, True, False]
    assert [goes_through(client, conversation_id="a") for _ in range(2)] == [True, False]


def test_a_key_comes_from_turn_attributes_or_langchain_metadata(client, limit):
    limit(one_call(per="tenant.id"))
    assert goes_through(client, ACME)
    agent().invoke(QUESTION, {"metadata": ZENITH})
    for call in (model().invoke, lambda *given: list(model().stream(*given))):
        with pytest.raises(BudgetExhausted):
            call("Hello", {"metadata": ACME})
    assert [goes_through(client, {"tenant.id": name}) for name in ("zenith", "third")] == [False, True]


def test_the_nearest_key_pays(client, limit):
    limit(one_call(per="tenant.id"))
    with spanledger.turn("nightly", attributes={"tenant.id": "operator"}):
        assert [goes_through(client, keys) for keys in (ACME, ZENITH, ACME, None)] == [True, True, False, True]


def test_calls_that_lack_the_key_share_one_bucket(client, limit):
    limit(one_call(per="tenant.id"))
    lacking = (None, {"other": 1}, {"tenant.id": ""})
    assert [goes_through(client, keys) for keys in (*lacking, ACME)] == [True, False, False, True]


def test_odd_keys_keep_apart(client, limit):
    limit(one_call(per="tenant.id"))
    keys = ["a", "A", "a:held", "a%3Aheld", "{a}", "é", "\udc80", 0, "x" * 5000 + "1", "x" * 5000 + "2"]
    assert [goes_through(client, {"tenant.id": key}) for key in keys * 2] == [True] * 10 + [False] * 10


@pytest.mark.parametrize("key", ["header:x-tenant", "context:tenant_id", "Metadata: tenant", "custom:tenant"])
def test_an_unknown_prefix_is_an_error_that_says_what_to_write(key):
    for fields in ({"per": key}, {"when": {key: "a"}}):
        with pytest.raises(ValueError, match=f"unknown prefix .* write 'attribute:{key}'"):
            Budget(model_calls=1, **fields)


@pytest.mark.parametrize("per", ["attribute:custom:tenant", "https://a.example/tenant", "urn:a:tenant", "a.b:tenant"])
def test_a_key_can_have_a_colon_in_its_name(client, traces, per):
    traces.instrument(budgets=[one_call(per=per)])
    key = per.removeprefix("attribute:")
    assert [goes_through(client, {key: tenant}) for tenant in "aba"] == [True, True, False]


@pytest.mark.parametrize(("per", "allowed"), [("baggage:tenant.id", [1, 1, 0]), ("tenant.id", [1, 0, 0])])
def test_baggage_is_a_key_only_when_asked_for(client, limit, per, allowed):
    limit(one_call(per=per))
    seen = []
    for tenant in ("acme", "zenith", "acme"):
        token = context.attach(baggage.set_baggage("tenant.id", tenant))
        seen.append(goes_through(client))
        context.detach(token)
    assert seen == allowed


def test_the_attribute_prefix_makes_a_key_of_a_scope_word(client, limit):
    limit(one_call(per="attribute:trace"))
    assert [goes_through(client, {"trace": name}) for name in "aba"] == [True, True, False]


def test_the_key_shows_on_turn_and_budget_spans(provider, traces, limit):
    provider.script = agent_script()
    limit(one_call(per="tenant.id", window="day"))
    with pytest.raises(BudgetExhausted):
        agent().invoke(QUESTION, {"metadata": ACME})
    spans = [traces.one("turn"), *traces.of("budget")]
    assert [(s["tenant.id"], s["budget.key"], s["budget.name"]) for s in spans] == [
        ("acme", "acme", "tenant.id-day")
    ] * 3
    assert (spans[-1]["budget.per"], spans[-1]["budget.action"]) == ("tenant.id", "stop")


@pytest.mark.parametrize(
    ("window", "first", "last", "following"),
    [
        ("minute", "2031-01-31T10:07:00", "2031-01-31T10:07:59", "2031-01-31T10:08:00"),
        ("hour", "2031-01-31T10:00:00", "2031-01-31T10:59:59", "2031-01-31T11:00:00"),
        ("day", "2031-01-31T00:00:00", "2031-01-31T23:59:59", "2031-02-01T00:00:00"),
        ("week", "2031-01-27T00:00:00", "2031-02-02T23:59:59", "2031-02-03T00:00:00"),  # from Monday
        ("month", "2032-02-01T00:00:00", "2032-02-29T23:59:59", "2032-03-01T00:00:00"),
        ("month", "2031-12-01T00:00:00", "2031-12-31T23:59:59", "2032-01-01T00:00:00"),
    ],
)
def test_a_window_resets_by_the_utc_clock_and_its_alerts_re_arm(
    client, traces, limit, clock, window, first, last, following
):
    limit(one_call(per="all", window=window))
    seen = []
    for moment in (first, last, last, following, following):
        clock.set(moment)
        seen.append(goes_through(client))
    assert seen == [True, False, False, True, False]
    assert alerts(traces) == ["warning", "exhausted"] * 2


def test_a_clock_that_steps_back_does_not_reopen_a_window(client, limit, clock):
    limit(one_call(per="all", window="minute"))
    assert goes_through(client)
    clock.now -= 5
    assert not goes_through(client)


def test_a_call_is_charged_to_the_window_that_let_it_in(provider, client, limit, clock):
    limit(Budget(output_tokens=100, action="stop", per="all", window="minute"))
    with in_flight(provider, lambda: ask(client, max_tokens=100), output=100):
        clock.now += 60
    assert goes_through(client, max_tokens=100)


def test_each_key_has_its_own_alerts(client, traces, limit):
    limit(Budget(model_calls=1, per="tenant.id"))
    assert all(goes_through(client, keys) for keys in (ACME, ZENITH) * 3)
    assert len(alerts(traces)) == 4
    seen = [(span["budget.key"], span["budget.state"]) for span in traces.of("budget")]
    assert sorted(seen) == [("acme", "exhausted"), ("acme", "warning"), ("zenith", "exhausted"), ("zenith", "warning")]


def test_a_refusal_by_one_budget_releases_the_others(provider, client, limit):
    everyone = Budget(model_calls=2, output_tokens=104, action="stop", per="all")
    limit(Budget(model_calls=1, output_tokens=100), everyone, one_call(per="tenant.id"))
    assert goes_through(client, ACME)  # It writes 4 tokens.
    with spanledger.turn(attributes=ACME) as turn, pytest.raises(BudgetExhausted) as refused:
        ask(client, max_tokens=100)
    assert refused.value.budget == "tenant.id"
    assert [use.used for use in turn.report.budgets if use.per == "turn"] == [0, 0]
    assert not goes_through(client, ZENITH, Budget(model_calls=0, action="stop"), max_tokens=100)
    assert goes_through(client, ZENITH, max_tokens=100)


def test_a_refusal_for_other_turns_reservations_does_not_exhaust_the_budget(provider, client, traces, limit):
    limit(Budget(output_tokens=150, action="stop", per="all"), max_wait=0)
    with (
        in_flight(provider, lambda: ask(client, max_tokens=100), output=10),
        pytest.raises(BudgetExhausted, match="reserved for calls in flight"),
        spanledger.turn(),
    ):
        ask(client, max_tokens=100)
    assert (traces.one("turn")["outcome"], traces.one("turn")["budget.exhausted"]) == ("incomplete", False)
    assert goes_through(client, max_tokens=100)
    assert alerts(traces) == ["refused"]


def test_a_call_in_flight_has_spent_its_count(provider, client, traces, limit):
    limit(one_call(per="all"))
    with in_flight(provider, lambda: ask(client)):
        assert not goes_through(client)
        assert alerts(traces) == ["warning", "exhausted"]


def test_a_shared_budget_given_to_turns_is_shared_between_them_and_counts_once_when_nested(client, limit):
    limit()
    plan = Budget(model_calls=2, action="stop", per="tenant.id")
    with spanledger.turn(attributes=ACME, budget=plan):
        assert goes_through(client, ACME, plan)
    assert [goes_through(client, ACME, plan) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("configured", "given"), [(3, 1), (1, 3)])
def test_two_limits_under_one_name_both_hold(client, limit, configured, given):
    limit(Budget(model_calls=configured, action="stop", per="all"))
    own = Budget(model_calls=given, action="stop", per="all")
    assert [goes_through(client, budget=own) for _ in range(2)] == [True, False]


def test_a_call_that_another_instrumentor_traces_is_charged_though_it_cannot_be_refused(client, traces, limit):
    limit(Budget(input_tokens=100, action="stop", per="all"))
    usage = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 101, "gen_ai.usage.output_tokens": 1}
    with spanledger.turn():
        traces.tracer.start_span("chat gemini", attributes=usage).end()
    assert not goes_through(client)
    assert alerts(traces) == ["warning", "exhausted"]


def test_new_settings_keep_what_was_spent(client, limit):
    limit(one_call(per="all"))
    assert goes_through(client)
    limit(Budget(model_calls=2, action="stop", per="all"))
    assert [goes_through(client), goes_through(client)] == [True, False]


def keys_kept(store):
    """For each budget."""
    return [len(window.counters) for window in store._counters._windows.values()]


def test_with_a_shared_store_every_key_keeps_its_own_total_past_the_bound(client, traces, shared_url, monkeypatch):
    traces.instrument(budgets=[one_call(per="tenant.id")], store_url=shared_url)
    monkeypatch.setattr(counters, "MAX_KEYS", 2)
    assert [goes_through(client, {"tenant.id": name}) for name in "abcd" * 2] == [True] * 4 + [False] * 4


@pytest.mark.parametrize("store_url", ["memory"], indirect=True)
def test_keys_past_the_bound_share_a_bucket_and_evict_no_live_window(client, limit, clock, caplog, monkeypatch):
    limit(one_call(per="tenant.id", window="day"))
    monkeypatch.setattr(counters, "MAX_KEYS", 2)
    assert [goes_through(client, {"tenant.id": name}) for name in "abcdab"] == [True] * 3 + [False] * 3
    (warning,) = warnings(caplog)
    assert "over 2 keys" in warning
    clock.now += 86400
    assert [goes_through(client, {"tenant.id": name}) for name in "cd"] == [True, True]


def test_new_conversations_are_served_past_the_bound(client, limit, monkeypatch):
    store = limit(one_call(per="conversation"))
    monkeypatch.setattr(counters, "MAX_KEYS", 2)
    assert all(goes_through(client, conversation_id=name) for name in "abcde")
    assert not goes_through(client, conversation_id="e")
    assert keys_kept(store) == [2]
