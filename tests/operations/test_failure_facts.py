import asyncio
import contextlib

import pytest
from scripted_provider import Reply

import spanledger


def test_facts_keep_their_identity_through_nested_tools_and_a_re_raise(traces):
    @spanledger.tool
    def charge():
        spanledger.add_receipt("charge_123")
        spanledger.set_effects("confirmed")
        raise TimeoutError("a private message")

    @spanledger.tool
    def checkout():
        spanledger.add_receipt("order_9")
        try:
            charge()
        except TimeoutError as error:
            raise RuntimeError from error

    with pytest.raises(RuntimeError) as raised, spanledger.turn():
        checkout()

    inner, outer = traces.named("execute_tool charge").facts, traces.named("execute_tool checkout").facts
    assert (inner.category, inner.receipts, inner.effects) == ("timeout", ("charge_123",), "confirmed")
    assert (outer.category, outer.receipts, outer.effects) == ("timeout", ("charge_123", "order_9"), "confirmed")
    assert spanledger.report_of(raised.value).failure == traces.one("turn").facts == outer


def test_a_providers_facts_reach_the_turn(api, provider, traces):
    provider.script = lambda asked: Reply(status=503)
    with pytest.raises(api.module.InternalServerError), spanledger.turn():
        api.create()
    assert traces.one("turn").facts == traces.one("model_call").facts
    assert traces.one("turn").facts.retry.attempts == 3


@pytest.mark.parametrize("result", [ValueError("no"), {"error": "no"}, {"is_error": True}, {"status": "error"}])
def test_a_tool_that_returns_an_error_has_failed(result, traces):
    with spanledger.turn() as turn:
        assert spanledger.tool(name="search")(lambda: result)() is result
    facts = traces.one("tool_call").facts
    assert (traces.one("tool_call")["outcome"], facts.category, facts.effects) == ("failed", "tool", "possible")
    assert turn.report.completed


@pytest.mark.parametrize("result", [None, "error", {"error": None}, {"errors": 3}])
def test_any_other_result_is_a_success(result, traces):
    spanledger.tool(name="search")(lambda: result)()
    assert traces.one("tool_call")["outcome"] == "completed"


@pytest.mark.parametrize(("said", "effects"), [(None, "possible"), ("none", "none"), (" Confirmed ", "confirmed")])
async def test_facts_observed_before_a_cancellation_survive_it(said, effects, traces):
    started = asyncio.Event()

    @spanledger.tool
    async def charge():
        spanledger.add_receipt("charge_123")
        if said:
            spanledger.set_effects(said)
        started.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(spanledger.turn()(charge)())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task

    for span in traces.spans:
        assert (span["outcome"], span.is_error) == ("cancelled", False)
        assert (span.facts.category, span.facts.receipts, span.facts.effects) == ("cancelled", ("charge_123",), effects)
    assert len(traces.spans) == 2


async def test_a_late_cancellation_does_not_replace_a_result(traces):
    @spanledger.tool
    async def charge():
        asyncio.current_task().cancel()
        return "charged"

    async def work():
        await charge()
        await asyncio.sleep(0)

    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.create_task(spanledger.turn()(work)())
    assert (traces.one("tool_call")["outcome"], traces.one("turn")["outcome"]) == ("completed", "cancelled")


def test_an_ended_turn_is_frozen(traces):
    with spanledger.turn() as turn:
        pass
    before = turn.report
    turn.mark_incomplete(used=1, max=1)
    assert turn.report == before
    assert traces.of("budget") == []


def test_facts_stay_within_their_bounds(traces, caplog):
    @spanledger.tool
    def charge():
        spanledger.add_receipt("/home/someone/a secret")
        for n in range(20):
            spanledger.add_receipt(f"{n:0100}")
        raise KeyError

    with pytest.raises(KeyError):
        charge()
    assert traces.one("tool_call").facts.receipts == tuple(f"{n:0100}" for n in range(8))
    assert "left out an id" in caplog.text
    assert "secret" not in caplog.text
