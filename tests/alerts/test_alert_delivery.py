"""Alerts in one process: in the log, at a webhook and through the app's function."""

import base64
import http.client
import logging
import threading
import time
from datetime import UTC, datetime

import openai
import pytest
from alert_receiver import SECRET, heard, receiver
from budget_apps import Clock, goes_through, warnings
from budget_redis import DEADLINE_S, until
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from wire_servers import certificate_for, recording_server, refusing_port

import spanledger
from spanledger import Budget
from spanledger._alerts import dispatch, outbox, webhook
from spanledger._operations import state
from spanledger._support import worker

DAILY = Budget(name="daily", per="tenant.id", window="day", cost_usd=10)


@pytest.fixture
def alerting(traces):
    def put_in_force(*budgets, **settings):
        traces.instrument(budgets=budgets or [DAILY], store_url="memory", **settings)
        state.current().store.clock = Clock()

    return put_in_force


def spend(dollars=8, tenant="acme", budget=None):
    with spanledger.turn(attributes={"tenant.id": tenant}, budget=budget):
        spanledger.charge(dollars)


def delivered():
    assert spanledger.flush(timeout=DEADLINE_S)


def logged(caplog):
    return warnings(caplog, "spanledger.alerts")


def losses(caplog):
    prefix = "spanledger: gave up on "
    return [line.removeprefix(prefix) for line in logged(caplog) if line.startswith(prefix)]


def test_a_warning_and_an_exhaustion_are_logged_posted_and_passed(alerting, hook, provider, traces, caplog):
    passed = []
    daily = Budget(name="daily", per="tenant.id", window="day", model_calls=2, warn_at=0.5, action="stop")
    alerting(daily, alert_webhook=hook.url, on_budget=passed.append)
    with openai.OpenAI() as client:
        assert [goes_through(client, {"tenant.id": "acme"}) for _ in range(4)] == [True, True, False, False]
    delivered()

    assert hook.alerts[1] == {
        "version": 1,
        "state": "exhausted",
        "budget": "daily",
        "key": "acme",
        "dimension": "model_calls",
        "used": 2,
        "max": 2,
        "cause": "spent",
        "resets_at": "2031-02-01T00:00:00+00:00",
        "trace_id": f"{traces.named('budget exhausted').raw.context.trace_id:032x}",
        "text": "Budget `daily` for `acme` is exhausted: used 2 of 2 model calls. Further work is refused. "
        "It resets at 2031-02-01 00:00 UTC.",
    }
    assert [alert.to_dict() for alert in passed] == hook.alerts
    assert (passed[0].cause, passed[0].resets_at) == (None, datetime(2031, 2, 1, tzinfo=UTC))
    assert type(passed[0]) is spanledger.types.BudgetAlert
    assert [line.partition(". ")[0] for line in logged(caplog)] == [
        "spanledger: Budget 'daily' for 'acme' has used 1 of 2 model calls (50%)",
        "spanledger: Budget 'daily' for 'acme' is exhausted: used 2 of 2 model calls",
    ]


def test_a_refusal_is_sent_once_with_its_cause(alerting, hook, provider):
    alerting(Budget(per="tenant.id", model_calls=9, on_missing_key="refuse"), alert_webhook=hook.url)
    with openai.OpenAI() as client:
        assert not any(goes_through(client) for _ in range(3))
    delivered()
    assert [(alert["state"], alert["cause"]) for alert in hook.alerts] == [("refused", "missing_key")]


def test_the_sampler_has_no_say(alerting, hook, traces):
    alerting(alert_webhook=hook.url, sampler=ALWAYS_OFF)
    spend()
    delivered()
    assert (heard(hook), traces.spans) == ([("warning", "acme")], [])


def test_a_variable_is_enough_with_no_tracer_provider_and_no_instrument(hook, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_ALERT_WEBHOOK", hook.url)
    spend(budget=DAILY)
    delivered()
    assert [(alert["key"], alert["trace_id"]) for alert in hook.alerts] == [("acme", None)]


@pytest.mark.parametrize(
    "tenant",
    ["<!channel> <@U1>", "@everyone", "[pay](https://a.example)", "a` *b* `c", "a\nb\r\x1b[2J\u2028\u202e", "&lt;"],
)
def test_a_tenants_name_stays_text(alerting, hook, caplog, tenant):
    alerting(alert_webhook=hook.url)
    spend(tenant=tenant)
    delivered()

    (alert,) = hook.alerts
    _, _, _, quoted_key, _ = alert["text"].split("`")
    assert alert["key"] == tenant
    assert quoted_key.isprintable()
    assert not set(quoted_key) & set("<>&@[]*:")
    assert [line.isprintable() for line in logged(caplog)] == [True]


def test_a_frameworks_own_limit_is_posted_but_is_no_warning_in_the_log(alerting, hook, caplog):
    alerting(alert_webhook=hook.url)
    with spanledger.turn() as turn:
        turn.mark_incomplete("iteration_limit")
    delivered()
    assert [(alert["budget"], alert["cause"]) for alert in hook.alerts] == [("iteration_limit", None)]
    assert [record.levelno for record in caplog.records if "iteration_limit" in record.getMessage()] == [logging.INFO]


def test_calls_go_on_while_the_webhook_and_the_function_are_stuck(alerting, hook):
    passed = []
    hook.may_answer.clear()
    alerting(alert_webhook=hook.url, on_budget=lambda alert: hook.may_answer.wait(DEADLINE_S) and passed.append(alert))
    for tenant in "abc":
        spend(tenant=tenant)
    assert not spanledger.flush(timeout=0.01)
    assert passed == []

    hook.may_answer.set()
    delivered()
    assert [alert.key for alert in passed] == [key for _, key in heard(hook)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("statuses", "tries", "lost"),
    [
        ([500, 429], 3, []),
        ([503] * 9, 4, ["1 alert for the webhook: it answered with status 503."]),
        ([404], 1, ["1 alert for the webhook: it answered with status 404."]),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(alerting, hook, caplog, statuses, tries, lost):
    hook.statuses = statuses
    alerting(alert_webhook=hook.url)
    spend()
    delivered()
    assert (len(hook.alerts), losses(caplog)) == (tries, lost)


@pytest.mark.parametrize(("asked", "pause_s"), [("7", 7), ("86400", 30), ("tomorrow", 0)])
def test_a_retry_waits_as_long_as_it_is_asked_within_a_bound(alerting, hook, monkeypatch, asked, pause_s):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    hook.statuses = [429]
    hook.reply_headers = {"Retry-After": asked}
    alerting(alert_webhook=hook.url)
    spend()
    delivered()
    assert pauses == [pause_s]


def test_a_receiver_that_is_slow_to_answer_gets_no_second_copy(alerting, hook, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "TIMEOUT_S", 0.2)
    hook.may_answer.clear()
    alerting(alert_webhook=hook.url)
    spend()
    delivered()
    assert len(until(lambda: hook.alerts)) == 1
    assert losses(caplog) == ["1 alert for the webhook: no answer came in 0.2 s, though the request was sent."]


def test_a_dead_receiver_is_named_once_and_its_further_losses_are_counted(alerting, caplog, traces):
    with refusing_port() as port:
        alerting(alert_webhook=f"http://127.0.0.1:{port}/{SECRET}")
        for tenant in "abc":
            spend(tenant=tenant)
        dispatch.close()

    reason = "for the webhook: the request failed (ConnectionRefusedError)."
    assert losses(caplog) == [f"1 alert {reason}", f"2 alerts {reason}"]
    assert traces.points("spanledger.dropped") == [({"spanledger.table": "alerts"}, 3)]
    assert SECRET not in caplog.text


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(alerting, hook, caplog, status):
    with recording_server() as elsewhere:
        hook.statuses = [status]
        hook.reply_headers = {"Location": f"{elsewhere.url}/{SECRET}"}
        alerting(alert_webhook=hook.url)
        spend()
        delivered()
    assert elsewhere.received == []
    assert "a redirect is not followed" in losses(caplog)[0]
    assert SECRET not in caplog.text


def test_no_tracer_sees_the_url(alerting, hook, monkeypatch, traces, caplog):
    """Tracers patch `http.client` or a library above it. The path is one that our own transports would meter."""
    seen = []
    monkeypatch.setattr(http.client.HTTPConnection, "putrequest", lambda *args, **_: seen.append(args))
    alerting(alert_webhook=hook.url.replace("?", "/v1/chat/completions?"))
    spend()
    delivered()
    assert (heard(hook), seen) == ([("warning", "acme")], [])
    assert {span["kind"] for span in traces.spans} == {"turn", "charge", "budget"}
    assert SECRET not in f"{traces.spans} {caplog.text} {state.current().settings!r}"


def test_a_url_may_have_a_password_and_letters_beyond_ascii(alerting, hook):
    alerting(alert_webhook=f"http://ann:p%40ss@127.0.0.1:{hook.server_port}/büro%201?a=ü#part")
    spend()
    delivered()
    ((path, headers),) = hook.requests
    assert path == "/b%C3%BCro%201?a=%C3%BC"
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"
    assert (headers["Host"], headers["Content-Type"]) == (f"127.0.0.1:{hook.server_port}", "application/json")


def test_the_environments_proxy_is_used(alerting, hook, monkeypatch):
    with receiver() as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.server_port}")
        alerting(alert_webhook=hook.url)
        spend()
        delivered()
    assert ([path for path, _ in proxy.requests], hook.requests) == ([hook.url], [])


@pytest.mark.integration
@pytest.mark.parametrize("is_trusted", [True, False])
@pytest.mark.parametrize("has_proxy", [True, False])
def test_https_sends_only_to_a_trusted_server(alerting, monkeypatch, tmp_path, caplog, has_proxy, is_trusted):
    tls, certificate = certificate_for(tmp_path)
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
    with recording_server(tls=tls) as server:
        monkeypatch.setenv("no_proxy", "" if has_proxy else "127.0.0.1")
        monkeypatch.setenv("https_proxy", server.url)
        alerting(alert_webhook=f"{server.url.replace('http', 'https')}/{SECRET}")
        spend()
        delivered()

    received = b"".join(server.received).decode()
    assert (SECRET in received, "CONNECT" in received) == (is_trusted, has_proxy)
    assert ["SSLCertVerificationError" in loss for loss in losses(caplog)] == [True] * (not is_trusted)


def test_a_flood_from_budgets_per_turn_is_bounded_and_keeps_no_tenants_alert_back(alerting, hook, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "MAX_WAITING", 2)
    hook.may_answer.clear()
    alerting(alert_webhook=hook.url)
    for _ in range(7):
        spend(0.01, budget=Budget(cost_usd=0.01))
        until(lambda: hook.alerts)
    spend()

    hook.may_answer.set()
    dispatch.close()
    assert [key for _, key in heard(hook)] == [None, "acme", None, None]
    assert losses(caplog) == [f"{lost} for the webhook: 2 others were waiting." for lost in ("1 alert", "3 alerts")]


@pytest.mark.parametrize("error", [KeyError(SECRET), SystemExit(1)])
def test_a_function_that_raises_harms_nothing(alerting, caplog, error):
    passed = []

    def on_budget(alert):
        passed.append(alert.key)
        raise error

    alerting(on_budget=on_budget)
    for tenant in "ab":
        spend(tenant=tenant)
    delivered()
    assert passed == ["a", "b"]
    assert losses(caplog)[0].startswith(f"1 alert for on_budget: it raised {type(error).__name__}.")
    assert SECRET not in "".join(logged(caplog))


def test_a_coroutine_function_is_awaited_outside_the_turn(alerting):
    passed = []

    async def on_budget(alert):
        passed.append((alert.key, spanledger.current_turn(), threading.current_thread() is threading.main_thread()))

    alerting(on_budget=on_budget)
    spend()
    delivered()
    assert passed == [("acme", None, False)]


def test_a_function_that_spends_does_not_call_itself_without_end(alerting):
    passed = []
    alerting(Budget(cost_usd=10), on_budget=lambda alert: (passed.append(alert), spend()))
    spend()
    delivered()
    delivered()
    assert len(passed) == 1


def test_an_exit_that_can_start_no_thread_sends_the_alerts_itself(alerting, hook, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    alerting(alert_webhook=hook.url)
    spend(0)
    monkeypatch.setattr(worker, "start_daemon", refuse)
    spend()
    assert hook.alerts == []
    dispatch.close()
    assert heard(hook) == [("warning", "acme")]


def test_a_later_instrument_keeps_the_receivers_that_it_does_not_name(alerting, hook):
    passed = []
    alerting(alert_webhook=hook.url, on_budget=passed.append)
    alerting(max_wait=1)
    spend()
    alerting(alert_webhook="")
    spend(tenant="bolt")
    delivered()
    assert (heard(hook), len(passed)) == ([("warning", "acme")], 2)
