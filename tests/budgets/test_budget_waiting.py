"""A call that only other calls' reservations keep back waits for them, unless that cannot help."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from budget_apps import ask, goes_through, in_flight, in_threads, model
from budget_redis import DEADLINE_S, until
from calling import client_of
from cli_apps import CLIENT, SPANLEDGER, app, finish, started
from report_spans import run_json
from scripted_provider import Reply
from sending import WIRES, each_sender

import spanledger
from spanledger import Budget, BudgetExhausted
from spanledger._budgets import waiting
from spanledger._operations import stalls

# One call with a cap of 100 fits at a time.
NARROW = Budget(output_tokens=150, action="stop", per="all")
QUEUED = Reply(id="job", extra={"status": "queued", "background": True, "usage": None, "output": []})


def waiters():
    return sum(len(queue.waiters) for queue in list(waiting.queues.values()))


def say(words):
    return [{"role": "user", "content": words}]


@pytest.fixture(autouse=True)
def nothing_is_left_waiting():
    yield
    assert not waiting.queues


@pytest.fixture
def quick_to_stall(monkeypatch):
    monkeypatch.setattr(stalls, "UNREAD_S", 0.2)


@pytest.mark.parametrize("per", ["turn", "all"])
def test_a_burst_that_fits_is_served_in_full_whatever_its_caps(provider, client, limit, per):
    provider.script = lambda asked: Reply(output=2)
    limit(Budget(output_tokens=150, action="stop", per=per))
    with spanledger.turn():
        results = in_threads(20, lambda: ask(client, max_tokens=100))
    assert not [result for result in results if isinstance(result, BudgetExhausted)]
    assert len(provider.bill) == 20


async def test_a_first_burst_with_no_caps_keeps_to_its_limit(provider, limit):
    provider.script = lambda asked: Reply(input=10, output=4000)  # $0.040025
    limit(Budget(cost_usd=0.5, action="stop", per="all"))
    client = client_of("openai", is_async=True)
    results = await asyncio.gather(*(ask(client) for _ in range(40)), return_exceptions=True)
    assert len(provider.bill) == 13
    assert [result.cause for result in results if isinstance(result, BudgetExhausted)] == ["spent"] * 27


@pytest.mark.slow
@pytest.mark.parametrize(("max_wait", "served"), [(DEADLINE_S, 1), (2, 3)], ids=["they wait", "none is refused for it"])
def test_a_short_first_reply_does_not_let_a_burst_go_while_long_ones_are_in_flight(
    provider, client, traces, max_wait, served
):
    traces.instrument(budgets=[Budget(output_tokens=9000, action="stop", per="all")], max_wait=max_wait)
    release = threading.Event()
    provider.script = lambda asked: Reply(output=10, wait=lambda: release.wait(DEADLINE_S))
    with ThreadPoolExecutor(3) as pool, in_flight(provider, lambda: ask(client), output=4000):
        with in_flight(provider, lambda: ask(client), output=10):
            burst = [pool.submit(goes_through, client) for _ in range(3)]
            until(lambda: waiters() == 3)
        until(lambda: (len(provider.bill), waiters()) == (2 + served, 3 - served))
        (holdings,) = waiting.holders.values()
        reserved = [holding.reserved.output_tokens for holding in holdings.values()]
        release.set()
    assert reserved == [4096, 3072] + [10] * (served - 1)
    assert all(call.result() for call in burst)


def test_waiting_calls_go_in_order_of_arrival_and_their_spans_show_the_wait(provider, client, traces, limit):
    provider.script = lambda asked: Reply(output=1)
    limit(NARROW)
    with ThreadPoolExecutor(5) as pool, in_flight(provider, lambda: ask(client, max_tokens=100), output=1):
        for number, cap in enumerate([100, 100, 45, 110, 45], 1):  # The small ones would fit at once.
            pool.submit(ask, client, messages=say(str(number)), max_tokens=cap)
            until(lambda number=number: waiters() == number)
    order = [asked.question for asked in provider.requests[1:]]
    assert (order[0], sorted(order[1:3]), order[3:]) == ("1", ["2", "3"], ["4", "5"])  # 2 and 3 fit together.
    assert [call.get("budget.wait_s") is not None for call in traces.of("model_call")] == [False] + [True] * 5


def test_another_tenant_and_a_free_model_do_not_queue_behind_a_waiting_call(provider, client, limit):
    free = {"house": {"input_mtok": 0, "output_mtok": 0}}
    limit(Budget(cost_usd=0.015, action="stop", per="tenant.id"), prices=free)
    acme = {"tenant.id": "acme"}
    with ThreadPoolExecutor(1) as pool, in_flight(provider, lambda: goes_through(client, acme, max_tokens=1000)):
        second = pool.submit(goes_through, client, acme, max_tokens=1000)
        until(waiters)
        assert goes_through(client, {"tenant.id": "other"}, max_tokens=1000)
        assert goes_through(client, acme, model="house")
        assert not goes_through(client, acme, max_tokens=4000)  # It could never fit, so it does not wait to hear so.
        assert not second.done()
    assert second.result()


@pytest.mark.parametrize(
    ("settings", "options", "advice"),
    [
        ({"max_wait": 0}, {}, "max_wait"),
        ({"max_wait": 0.1}, {}, "max_wait"),
        ({}, {"timeout": 0.1}, "client's timeout"),
    ],
)
def test_calls_give_up_together_when_the_queue_does_not_move(provider, client, limit, settings, options, advice):
    limit(NARROW, **settings)
    with in_flight(provider, lambda: ask(client, max_tokens=100)):
        refusals = in_threads(8, lambda: ask(client, max_tokens=100, **options))
    assert {(refusal.cause, advice in str(refusal)) for refusal in refusals} == {("reserved", True)}
    assert len(provider.bill) == 1


@each_sender
async def test_a_transports_own_timeout_ends_the_wait(sender, provider, client, traces):
    traces.instrument(budgets=[NARROW], max_wait=10**9)
    call = sender.send(provider.url + WIRES[0].path(), json=WIRES[0].body(), timeout=0.1)
    if not sender.is_async:  # It never awaits, so a thread with no event loop can run it.
        call = asyncio.to_thread(call.send, None)
    with in_flight(provider, lambda: ask(client, max_tokens=100)), pytest.raises(BudgetExhausted, match="timeout"):
        await call


def test_a_langchain_models_timeout_ends_the_wait(provider, client, traces):
    traces.instrument(budgets=[NARROW], max_wait=10**9)
    with in_flight(provider, lambda: ask(client, max_tokens=100)), pytest.raises(BudgetExhausted, match="timeout"):
        model(timeout=0.1).invoke("Hello")


def test_a_queue_that_moves_outlasts_max_wait(provider, client, traces, monkeypatch):
    """Each reply takes 40 seconds by the clock that waiting goes by."""
    skipped = [0]
    monotonic = waiting.time.monotonic

    def slow_reply():
        until(lambda: waiters() == 5 - len(provider.bill))
        queue = next(iter(waiting.queues.values()), None)
        assert queue is None or monotonic() + skipped[0] - queue.moved_at < 40
        skipped[0] += 40

    clock = type("Clock", (), {"monotonic": staticmethod(lambda: monotonic() + skipped[0])})
    monkeypatch.setattr("spanledger._operations.admission.time", clock)
    monkeypatch.setattr(waiting, "time", clock)
    provider.script = lambda asked: Reply(output=1, wait=slow_reply)
    traces.instrument(budgets=[NARROW])
    in_threads(5, lambda: ask(client, max_tokens=100))
    assert (len(provider.bill), skipped) == (5, [200])


async def test_a_waiting_task_blocks_no_loop_and_can_be_cancelled(provider, client, traces, limit):
    limit(NARROW)
    async_client = client_of("openai", is_async=True)
    with in_flight(provider, lambda: ask(client, max_tokens=100), output=1):
        first, second = (asyncio.create_task(ask(async_client, max_tokens=100)) for _ in range(2))
        await asyncio.to_thread(until, lambda: waiters() == 2)
        first.cancel()
        await asyncio.wait([first])
        assert waiters() == 1
    await second
    assert [call["outcome"] for call in traces.of("model_call")] == ["completed", "cancelled", "completed"]
    assert (len(provider.bill), waiting.holders) == (2, {})


@pytest.mark.slow
async def test_sync_calls_that_fill_the_default_executor_do_not_hold_up_the_async_call_that_they_wait_for(
    provider, client, traces
):
    traces.instrument(budgets=[NARROW], max_wait=10**9)
    provider.script = lambda asked: Reply(output=1)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async_client = openai.AsyncOpenAI(base_url=provider.url.replace("127.0.0.1", "localhost") + "/v1")

    def when_the_async_call_has_its_room():
        until(lambda: waiting.holders)
        ask(client, max_tokens=100)

    async with asyncio.timeout(DEADLINE_S), async_client:
        await asyncio.gather(asyncio.to_thread(when_the_async_call_has_its_room), ask(async_client, max_tokens=100))
    assert len(provider.bill) == 2


@pytest.mark.integration
def test_trios_tasks_wait_and_can_be_cancelled(provider, limit):
    trio = pytest.importorskip("trio")
    provider.script = lambda asked: Reply(output=1, wait=lambda: release.wait(DEADLINE_S))
    release = threading.Event()
    limit(NARROW)

    async def main():
        async with openai.AsyncOpenAI() as client, trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(lambda: ask(client, max_tokens=100))
            await trio.to_thread.run_sync(until, lambda: waiters() == 3)
            with trio.move_on_after(0.05) as scope:
                await ask(client, max_tokens=100)
            assert scope.cancelled_caught
            release.set()

    trio.run(main)
    assert len(provider.bill) == 4


@pytest.mark.integration
def test_greenlets_wait_for_each_other_and_can_be_killed(provider, tmp_path, capsys):
    pytest.importorskip("gevent")
    provider.script = lambda asked: Reply(output=1)
    source = """
        import gevent
        from spanledger._budgets import waiting

        greenlets = [gevent.spawn(ask, max_tokens=100) for _ in range(10)]
        while sum(len(queue.waiters) for queue in waiting.queues.values()) < 2:
            gevent.sleep(0)
        greenlets.pop().kill()
        gevent.joinall(greenlets, raise_error=True)
        assert not waiting.queues and not waiting.holders
    """
    command = app(tmp_path, "import gevent.monkey; gevent.monkey.patch_all()", CLIENT, source)
    out = tmp_path / "spans.jsonl"
    with started(SPANLEDGER, "run", "--total", "output_tokens=150", "--out", out, *command) as process:
        ended = finish(process)
    assert (ended.code, len(provider.bill)) == (0, 9), ended.err
    assert run_json(capsys, out)["total"]["model_calls"] == 9


async def test_a_sync_call_on_a_running_loop_is_refused_at_once(provider, client, traces):
    traces.instrument(budgets=[NARROW], max_wait=10**9)
    with in_flight(provider, lambda: ask(client, max_tokens=100)):
        with pytest.raises(BudgetExhausted, match="cannot wait on a running event loop"):
            ask(client, max_tokens=100)
        assert goes_through(client, max_tokens=10)


@pytest.mark.slow
@pytest.mark.parametrize("chunks_read", [0, 1])
@pytest.mark.parametrize("through", ["client", "langchain"])
def test_a_call_behind_a_stream_that_its_own_thread_holds_is_refused(provider, client, limit, through, chunks_read):
    limit(NARROW, max_wait=10**9)
    if through == "client":
        stream = ask(client, max_tokens=100, stream=True)
    else:
        stream = model().stream("Hello", max_tokens=100)
        next(stream)  # It sends nothing before this.
    for _ in range(chunks_read):
        next(stream)
    with pytest.raises(BudgetExhausted, match="read or close the open streams") as refused:
        ask(client, max_tokens=100)
    list(stream)
    assert (refused.value.cause, goes_through(client, max_tokens=100)) == ("reserved", True)


async def test_streams_that_are_opened_together_and_read_later_do_not_wait_for_each_other(
    limit, quick_to_stall, provider
):
    limit(NARROW, max_wait=10**9)
    client = client_of("openai", is_async=True)
    opening = (ask(client, max_tokens=70, stream=True) for _ in range(5))
    opened = await asyncio.gather(*opening, return_exceptions=True)
    assert [getattr(result, "cause", None) for result in opened] == [None] * 2 + ["reserved"] * 3
    for stream in opened[:2]:
        await stream.close()


@each_sender
async def test_a_call_waits_for_a_stream_whose_reader_waits_for_the_model(
    sender, provider, client, traces, monkeypatch
):
    """The stream stays silent for as long as the waiting call takes to look at it five times."""
    pytest.importorskip(sender.package)
    traces.instrument(budgets=[Budget(output_tokens=4100, action="stop", per="all")])
    looks = []
    blocks_for_good = stalls.blocks_for_good
    monkeypatch.setattr(stalls, "UNREAD_S", 0.001)
    monkeypatch.setattr(stalls, "blocks_for_good", lambda *asked: looks.append(1) or blocks_for_good(*asked))
    provider.play(Reply(stall=lambda: until(lambda: len(looks) >= 5)))

    def read():
        asyncio.run(sender.ask(provider, WIRES[0], stream=True))

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        until(lambda: any(h.holder.reader and h.holder.reader.in_read for h in holdings()) and provider.bill)
        monkeypatch.setattr(stalls, "UNREAD_S", 0.1)
        assert await asyncio.to_thread(goes_through, client, max_tokens=100)
        reading.result()
    assert len(looks) >= 5


def holdings():
    return [holding for counter in list(waiting.holders) for holding in waiting.holdings_on(counter)]


def test_a_call_made_while_reading_a_stream_goes_before_those_that_wait_for_the_stream(provider, client, limit):
    limit(NARROW)
    provider.script = lambda asked: Reply(output=1)
    with ThreadPoolExecutor(1) as pool:
        stream = ask(client, max_tokens=100, stream=True)
        behind = pool.submit(ask, client, messages=say("behind"), max_tokens=100)
        until(waiters)
        ask(client, messages=say("within"), max_tokens=10)
        list(stream)
        behind.result()
    assert [asked.question for asked in provider.requests[1:]] == ["within", "behind"]


def test_a_call_inside_the_call_that_holds_the_room_is_refused(provider, client, traces):
    from langchain_core.language_models import SimpleChatModel

    class Relay(SimpleChatModel):
        _llm_type = "relay"

        def _call(self, *arguments, **options):
            client.embeddings.create(model="text-embedding-3-small", input="Hello " * 100)

    traces.instrument(budgets=[Budget(tokens=4200, action="stop")], max_wait=10**9)
    with pytest.raises(BudgetExhausted, match="Waiting would not help"):
        Relay().invoke("Hello")


def test_a_call_behind_a_background_response_is_refused(provider, client, limit):
    pytest.importorskip("openai", "1.82")
    limit(NARROW, max_wait=10**9)
    provider.play(QUEUED)
    client.responses.create(model="gpt-4o", input="Hello", background=True, max_output_tokens=100)
    with pytest.raises(BudgetExhausted, match="poll background responses"):
        ask(client, max_tokens=100)


@pytest.mark.slow
def test_a_call_waits_for_another_process_unless_that_is_stalled(provider, client, traces, shared_url, tmp_path):
    source = f"""
        import spanledger, sys
        from spanledger._operations import stalls

        spanledger.instrument(store_url={shared_url!r}, budgets=[spanledger.{NARROW!r}])
        ask(max_tokens=100)
        stalls.UNREAD_S = 0
        stream = ask(max_tokens=100, stream=True)
        stalls.tell_other_processes()
        print("holding")
        sys.stdin.read()
    """
    traces.instrument(budgets=[NARROW], store_url=shared_url, max_wait=10**9)
    provider.script = lambda asked: Reply(output=1)
    provider.play(Reply(output=1, wait=lambda: until(waiters)), Reply(output=1), Reply(output=1))
    with started(*app(tmp_path, CLIENT, source)) as other:
        until(lambda: provider.bill)
        goes_through(client, max_tokens=100)  # It waits, and then comes before or after the other's stream.
        assert traces.one("model_call")["budget.wait_s"] > 0
        assert other.stdout.readline() == "holding\n"
        with pytest.raises(BudgetExhausted, match="Waiting would not help"):
            ask(client, max_tokens=100)
        assert finish(other).code == 0
    assert goes_through(client, max_tokens=100)
