"""How the run of an agent that the settings name ends, and what stands inside it."""

import asyncio
import enum
from collections import defaultdict
from types import SimpleNamespace

import pytest
from agent_apps import turns
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._core.agents import matches

DONE = {"status": "done"}
SEARCH = Reply(tools=["search"])
RUN = """
def run(result=None, steps=10):
    loop(steps)
    return result
"""

# Each of these asks the model twice, and gives `result` in its own way.
KINDS = """
import asyncio

def function(result):
    ask(); ask()
    return result

async def coroutine(result):
    ask(); await asyncio.sleep(0); ask()
    return result

def returning_generator(result):
    yield ask()
    yield ask()
    return result

def generator(result):
    yield ask()
    ask()
    yield result

async def async_generator(result):
    yield ask()
    ask()
    yield result

def gives_coroutine(result): return coroutine(result)
def gives_generator(result): return generator(result)
def gives_returning_generator(result): return returning_generator(result)
def gives_async_generator(result): return async_generator(result)
def gives_task(result): return asyncio.ensure_future(coroutine(result))
async def awaits_to_async_generator(result): return async_generator(result)
def gives_coroutine_of_async_generator(result): return awaits_to_async_generator(result)
"""
KIND_NAMES = [line.partition("def ")[2].partition("(")[0] for line in KINDS.splitlines() if "def " in line]


async def result_of(work):
    while hasattr(work, "__await__"):
        work = await work
    if hasattr(work, "__aiter__"):
        return [item async for item in work][-1]
    if not hasattr(work, "__next__"):
        return work

    item = None
    while True:
        try:
            item = next(work)
        except StopIteration as stop:
            return stop.value or item


@pytest.mark.parametrize("kind", KIND_NAMES)
async def test_each_kind_of_function_is_one_turn_that_its_result_decides(kind, shop, provider, traces):
    run = getattr(shop(KINDS, kind, completed=DONE, name="clerk"), kind)
    for result in (DONE, {"status": "a private excuse"}):
        assert await result_of(run(result)) is result

    assert turns(traces) == ["clerk: completed", "clerk: stopped_early"]
    assert [turn["total.model_calls"] for turn in traces.of("turn")] == [2, 2]
    assert "private" not in "".join(span.raw.to_json() for span in traces.spans)
    assert spanledger.current_turn() is None
    traces.check_bill(provider)


@pytest.mark.parametrize("kind", ["generator", "async_generator"])
@pytest.mark.parametrize(("items", "outcome"), [(1, "cancelled"), (2, "completed")])
async def test_a_stream_that_is_left_is_cancelled_unless_it_has_said_that_it_is_done(
    kind, items, outcome, shop, traces
):
    stream = getattr(shop(KINDS, kind, completed=DONE), kind)(DONE)
    for _ in range(items):
        next(stream) if kind == "generator" else await anext(stream)
    stream.close() if kind == "generator" else await stream.aclose()
    assert turns(traces) == [f"{kind}: {outcome}"]


async def test_an_async_generator_gets_what_is_sent_and_thrown_and_is_closed(shop, traces):
    app = shop("""
        seen = []
        async def run():
            try:
                seen.append((yield 1))
                yield 2
            except KeyError as error:
                seen.append(error)
                yield 3
            finally:
                seen.append("closed")
    """)
    stream = app.run()
    error = KeyError()
    assert [await anext(stream), await stream.asend("sent"), await stream.athrow(error)] == [1, 2, 3]
    await stream.aclose()
    assert app.seen == ["sent", error, "closed"]


async def test_a_cancelled_run_is_cancelled(shop, traces):
    app = shop("import asyncio\nasync def run(): await asyncio.Event().wait()", completed=DONE)
    task = asyncio.create_task(app.run())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert turns(traces) == ["run: cancelled"]


def test_an_exception_fails_the_run_and_reaches_the_app(shop, traces):
    app = shop("def run(error): ask(); raise error", completed=DONE)
    error = KeyError("a private key")
    with pytest.raises(KeyError) as raised:
        app.run(error)
    assert raised.value is error
    assert turns(traces) == ["run: failed"]
    assert spanledger.report_of(error).usage.model_calls == 1


def test_a_run_that_says_completed_may_end_on_a_tool(shop, provider, traces):
    traces.instrument(budgets=[Budget(tool_calls=2, action="stop")])
    provider.play(SEARCH, SEARCH)
    shop(RUN, completed=DONE).run(DONE, steps=2)
    one_round = ("  chat gpt-4o", "  tool_round", "    execute_tool search")
    assert traces.outline() == ["invoke_agent run", *one_round, *one_round]


@pytest.mark.parametrize(("result", "outcome"), [(True, "completed"), (False, "iteration_limit")])
def test_a_run_that_takes_its_tools_away_gave_up_unless_it_says_completed(result, outcome, shop, provider, traces):
    source = """
        def run(result):
            messages = [{"role": "user", "content": "Hello"}]
            for _ in range(4):
                reply = ask(messages, tools=TOOLS)
                messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": ""}]
            ask(messages)
            return result
    """
    provider.script = lambda asked: SEARCH if asked.tools else Reply()
    shop(source, completed=True).run(result)
    assert turns(traces) == [f"run: {outcome}"]


@pytest.mark.parametrize(
    ("row", "result", "last_reply", "outcome"),
    [
        ({}, None, Reply(), "completed"),
        ({}, DONE, SEARCH, "tool_calls_unanswered"),
        ({"completed": DONE}, None, Reply(), "stopped_early"),
        ({"completed": DONE}, None, Reply(truncated=True), "output_truncated"),
        ({"completed": DONE}, DONE, Reply(truncated=True), "output_truncated"),
        ({"completed": DONE, "iteration_limit": "limit"}, "limit", Reply(), "iteration_limit"),
        ({"iteration_limit": "limit"}, "limit", SEARCH, "iteration_limit"),
        ({"iteration_limit": "limit"}, "other", Reply(), "completed"),
        ({"completed": DONE, "suspended": "waiting"}, "waiting", SEARCH, "suspended"),
    ],
)
def test_the_result_and_the_last_reply_give_the_outcome(row, result, last_reply, outcome, shop, provider, traces):
    provider.play(SEARCH, last_reply)
    shop(RUN, **row).run(result, steps=2)
    assert turns(traces) == [f"run: {outcome}"]


def test_a_budget_per_turn_binds_a_run_that_swallows_its_refusals(shop, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=2, action="stop")])
    source = """
        import contextlib
        def run():
            for _ in range(5):
                with contextlib.suppress(Exception):
                    loop()
            return {"status": "done"}
    """
    app = shop(source, completed=DONE)
    app.run()
    app.run()
    assert len(provider.requests) == 4
    assert turns(traces) == ["run: budget_exhausted"] * 2


def test_a_refusal_that_the_agent_raises_as_its_own_error_is_still_a_refusal(shop, provider, traces):
    traces.instrument(budgets=[Budget(model_calls=0, action="stop")])
    app = shop("""
        def run():
            try:
                ask()
            except Exception:
                pass
            raise RuntimeError("the model is out")
    """)
    with pytest.raises(RuntimeError):
        app.run()
    assert turns(traces) == ["run: budget_exhausted"]


@pytest.mark.parametrize("tool", ["lambda: 'found'", "spanledger.tool(name='search')(lambda: 'found')"])
def test_tools_and_their_budgets_are_as_in_a_turn_of_the_apps_own(tool, shop, provider, traces):
    traces.instrument(budgets=[Budget(tool_calls=2, action="stop")])
    provider.script = lambda asked: SEARCH
    app = shop(f"import spanledger\ndef work(): loop(tool={tool})\ndef run(): work()")

    outlines = []
    for run in (app.run, spanledger.turn("run")(app.work)):
        traces.clear()
        with pytest.raises(spanledger.BudgetExhausted):
            run()
        outlines.append(traces.outline())
    assert outlines[0] == outlines[1]
    assert outlines[0].count("    execute_tool search") >= 2


def test_a_run_in_its_own_tool_nests_and_draws_on_the_budget_above(shop, provider, traces):
    app = shop("def run(): loop(tool=search); return 'done'\ndef search(): return run()", completed="done")
    provider.play(SEARCH, Reply(), Reply())
    app.run()
    assert turns(traces) == ["run: completed", "  run: completed"]
    assert traces.of("turn")[1].parent.name == "tool_round"

    traces.instrument(budgets=[Budget(model_calls=3, action="stop")])
    provider.script = lambda asked: SEARCH
    with pytest.raises(spanledger.BudgetExhausted):
        app.run()
    assert len(provider.requests) == 3 + 3


@pytest.mark.parametrize(("outer_row", "outcome"), [({}, "stopped_early"), ({"completed": DONE}, "completed")])
def test_an_unfinished_run_leaves_its_caller_unfinished_unless_that_says_otherwise(outer_row, outcome, shop, traces):
    traces.instrument(agents=[{"run": "shop:outer", **outer_row}])
    shop(RUN + "def outer(): run(); return {'status': 'done'}", completed=DONE).outer()
    assert turns(traces) == [f"outer: {outcome}", "  run: stopped_early"]


class Status(enum.Enum):
    DONE = "finished"
    FAILED = 2


class Guarded:
    @property
    def answer(self):
        raise LookupError

    def __eq__(self, other):
        raise AssertionError


@pytest.mark.parametrize(
    ("result", "pattern", "expected"),
    [
        (SimpleNamespace(status="done"), DONE, True),
        ({"status": "Done"}, DONE, False),
        ({"status": "done", "steps": 3}, {"status": "done", "steps": 4}, False),
        ({"status": "ok"}, {"status": ["done", "ok"]}, True),
        ({"status": Status.DONE}, {"status": "DONE"}, True),
        ({"status": Status.DONE}, {"status": "finished"}, True),
        ({"status": Status.FAILED}, {"status": "DONE"}, False),
        (Status.FAILED, 2, True),
        ({"info": SimpleNamespace(ok=True)}, {"info": {"ok": True}}, True),
        ({"info": SimpleNamespace(ok=True)}, {"info.ok": True}, True),
        ({"info.ok": True}, {"info.ok": True}, True),
        ({"info": None}, {"info": {"ok": False}}, False),
        ({"ok": 1}, {"ok": True}, False),
        ({"ok": "false"}, {"ok": True}, False),
        ({"code": False}, {"code": 0}, False),
        ({"code": 0}, {"code": 0}, True),
        ({"error": None}, {"error": False}, True),
        ({}, {"error": False}, False),
        ({"score": 1.0}, {"score": "1.0"}, True),
        (("an answer", True), {"1": True}, True),
        ([{"role": "user"}, {"role": "exit"}], {"-1": {"role": "exit"}}, True),
        ([], {"-1": True}, False),
        (Guarded(), {"answer": "done"}, False),
        (Guarded(), "done", False),
        (None, DONE, False),
    ],
)
def test_a_pattern_matches_keys_attributes_and_values(result, pattern, expected):
    assert matches(result, pattern) is expected


def test_matching_leaves_the_result_as_it_was():
    result = defaultdict(list)
    assert not matches(result, DONE)
    assert not result
