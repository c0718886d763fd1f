"""Every way to run a runnable, behind one signature. Each stream checks that no span leaks to its consumer."""

import asyncio
import warnings

import pytest
from langchain_core.language_models import BaseChatModel
from opentelemetry import context

HAS_V3 = hasattr(BaseChatModel, "_iter_v2_events")


def _drain(items):
    before, found = context.get_current(), []
    for item in items:
        assert context.get_current() == before
        found.append(item)
    return found


async def _drain_async(items):
    before, found = context.get_current(), []
    async for item in items:
        assert context.get_current() == before
        found.append(item)
    return found


def invoke(app, given, config=None):
    return app.invoke(given, config)


def ainvoke(app, given, config=None):
    return asyncio.run(app.ainvoke(given, config))


def batch(app, given, config=None):
    return app.batch([given], config)[0]


def abatch(app, given, config=None):
    return asyncio.run(app.abatch([given], config))[0]


def stream(app, given, config=None, **options):
    return _drain(app.stream(given, config, **options))


def astream(app, given, config=None, **options):
    return asyncio.run(_drain_async(app.astream(given, config, **options)))


def astream_across_tasks(app, given, config=None):
    async def main():
        items, found = app.astream(given, config), []

        async def step():
            before, item = context.get_current(), await anext(items, items)
            assert context.get_current() == before
            return item

        while (item := await asyncio.create_task(step())) is not items:
            found.append(item)
        return found

    return asyncio.run(main())


def events_v2(app, given, config=None):
    return asyncio.run(_drain_async(app.astream_events(given, config, version="v2")))


def _v3(method, given, config):
    if not HAS_V3:
        pytest.skip("this LangChain has no v3 events")
    warnings.simplefilter("ignore")  # They are beta on a model, and deprecated on a graph.
    return method(given, config, version="v3")


def events_v3(app, given, config=None):
    return _drain(_v3(getattr(app, "stream_events", None), given, config))


def aevents_v3(app, given, config=None):
    async def main():
        return await _drain_async(await _v3(app.astream_events, given, config))

    return asyncio.run(main())


def tokens(graph, given, config=None):
    return stream(graph, given, config, stream_mode="messages")


def atokens(graph, given, config=None):
    return astream(graph, given, config, stream_mode="messages")


def close_early(app, given, after=1, **options):
    items = app.stream(given, **options)
    found = [next(items) for _ in range(after)]
    items.close()
    return found


def break_async(app, given, after=1, **options):
    """The event loop finalises what the app left."""

    async def main():
        found = []
        async for item in app.astream(given, **options):
            found.append(item)
            if len(found) == after:
                break
        return found

    return asyncio.run(main())


def over(*drivers):
    return pytest.mark.parametrize("drive", drivers)


_ANY = (invoke, ainvoke, batch, abatch, stream, astream, astream_across_tasks, events_v2)
sync_and_async = over(invoke, ainvoke)
main_drivers = over(invoke, ainvoke, stream, astream)
each_driver = over(*_ANY)
each_model_driver = over(*_ANY, events_v3, aevents_v3)
each_graph_driver = over(*_ANY, events_v3, aevents_v3, tokens, atokens)
each_quitter = over(close_early, break_async)
