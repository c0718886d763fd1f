"""A worker of the app's own, which takes its jobs from a queue or a pipe of `multiprocessing`."""

import os

import pytest
from cli_apps import of_kind, spans_in
from test_pools_and_children import figures, launched, reports, short_temp  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs fork")]

WORKER = """
        def worker(take, reply):
            while (count := take()) is not None:
                reply(calls(count))

        def serve(jobs, results):
            while (count := jobs.get()) is not None:
                results.put(calls(count))

        def start(target, *args):
            process = context.Process(target=target, args=args)
            process.start()
            return process
"""


def tenants(tmp_path):
    """The tenant of each call that was billed."""
    calls = of_kind(spans_in(tmp_path / "spans.jsonl"), "model_call")
    return [call.get("tenant.id") for call in calls if call.get("gen_ai.usage.output_tokens")]


@pytest.mark.parametrize(
    ("method", "channel"),
    [
        ("fork", "Queue"),
        ("spawn", "Queue"),
        ("forkserver", "JoinableQueue"),
        ("fork", "SimpleQueue"),
        ("fork", "Pipe"),
        ("spawn", "Pipe"),
    ],
)
def test_each_job_is_its_senders_while_the_workers_starter_is_still_open(tmp_path, provider, method, channel):
    source = f"""
        import contextvars

        def ask(count):
            send(count)
            return receive()

        def others():
            cap = spanledger.Budget(model_calls=2, action="stop")
            in_turn("capped", lambda: ask(5), tenant="globex", budget=cap)
            in_turn("idle", lambda: ask(0), tenant="globex")

        def starter():
            global process
            process = start(worker, take, reply)
            assert ask(1) == 1
            contextvars.Context().run(others)
            assert ask(1) == 1

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            if {channel!r} == "Pipe":
                ours, theirs = context.Pipe()
                send, receive, take, reply = ours.send, ours.recv, theirs.recv, theirs.send
            else:
                jobs, results = context.{channel}(), context.{channel}()
                send, receive, take, reply = jobs.put, results.get, jobs.get, results.put

            in_turn("starter", starter)
            assert ask(3) == 3
            calls(1)
            send(None)
            process.join()
    """
    ended = launched(tmp_path, WORKER + source, "--out", "spans.jsonl")

    assert figures(ended) == {"starter": (2, []), "capped": (2, []), "idle": (0, [])}, ended.err
    assert reports(ended)["capped"]["outcome"] == "incomplete"
    assert sorted(tenants(tmp_path), key=str) == 4 * [None] + 2 * ["acme"] + 2 * ["globex"]


def test_a_turn_follows_its_job_along_a_pipeline_and_no_result_brings_it_back(tmp_path, provider):
    source = """
        def server():
            first, second, results = context.Queue(), context.Queue(), context.Queue()
            stages = [start(serve, first, second), start(serve, second, results)]

            def work():
                first.put(2)
                assert results.get() == 2
                first.put(0)

            in_turn("both stages", work)
            assert results.get() == 0
            calls(1)
            first.put(None)
            second.put(None)
            for stage in stages:
                stage.join()

        if __name__ == "__main__":
            context = multiprocessing.get_context("fork")
            start(server).join()
    """
    ended = launched(tmp_path, WORKER + source, "--out", "spans.jsonl")

    assert figures(ended) == {"both stages": (4, [])}, ended.err
    assert sorted(tenants(tmp_path), key=str) == [None] + 4 * ["acme"]


def test_a_batch_of_several_turns_jobs_is_billed_to_none_and_none_is_exact(tmp_path, provider):
    source = """
        import contextvars

        def batcher():
            batch = [jobs.get(), jobs.get(timeout=30)]
            results.put(calls(sum(batch)))

        def second():
            jobs.put(1)
            results.get()

        def first():
            jobs.put(1)
            contextvars.Context().run(in_turn, "second", second, "globex")

        if __name__ == "__main__":
            context = multiprocessing.get_context("fork")
            jobs, results = context.Queue(), context.Queue()
            process = start(batcher)
            in_turn("first", first)
            process.join()
    """
    ended = launched(tmp_path, WORKER + source, "--out", "spans.jsonl")

    assert figures(ended) == {name: (0, ["unacknowledged"]) for name in ("first", "second")}, ended.err
    assert tenants(tmp_path) == [None, None]


def test_a_job_that_cannot_be_followed_leaves_its_turn_not_exact(tmp_path, provider):
    source = """
        import asyncio

        async def serve_async():
            results.put(calls(await asyncio.to_thread(jobs.get)))

        def work():
            asyncio.run(asyncio.to_thread(jobs.put, 1))
            results.get()

        if __name__ == "__main__":
            context = multiprocessing.get_context("fork")
            jobs, results = context.Queue(), context.Queue()
            process = start(lambda: asyncio.run(serve_async()))
            in_turn("sender", work)
            process.join()
    """
    assert figures(launched(tmp_path, WORKER + source)) == {"sender": (0, ["unacknowledged"])}


def test_a_log_record_and_a_message_to_a_socket_carry_nothing(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("SPANLEDGER_STORE_URL", "memory")  # Any hand-off then leaves a gap.
    source = """
        import logging.handlers, pickle
        from multiprocessing.connection import Client, Listener

        def work():
            records = multiprocessing.Queue()
            logging.handlers.QueueHandler(records).emit(logging.makeLogRecord({"msg": "Hello"}))
            assert records.get().msg == "Hello"

            with Listener(("127.0.0.1", 0)) as listener, Client(listener.address) as client, listener.accept() as peer:
                client.send("Hello")
                assert peer.recv_bytes() == pickle.dumps("Hello")

        if __name__ == "__main__":
            in_turn("sender", work)
    """
    assert figures(launched(tmp_path, source)) == {"sender": (0, [])}
