import pytest
from calling import Responses, done, drained, each_api
from scripted_provider import Reply

from spanledger._operations import background_calls

pytest.importorskip("openai", "1.82")

QUEUED = Reply(id="job", extra={"status": "queued", "background": True, "usage": None, "output": []})
FINISHED = Reply(id="job", input=300, output=40, extra={"background": True})


@each_api(Responses)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_background_response_counts_once_however_often_it_is_polled(api, stream, provider, traces):
    provider.play(QUEUED, QUEUED, FINISHED, FINISHED)
    await done(api.create(background=True))
    await done(api.resource.retrieve("job"))
    assert traces.spans == []
    for _ in range(2):
        polled = await done(api.resource.retrieve("job", **({"stream": True} if stream else {})))
        if stream:
            await drained(polled)
    (span,) = traces.spans
    assert (span.tokens, span["outcome"]) == ((300, 40), "completed")


def test_a_cancelled_background_response_keeps_what_it_used(provider, traces):
    provider.play(QUEUED, Reply(id="job", input=300, output=7, extra={"status": "cancelled"}))
    api = Responses()
    api.create(background=True)
    api.resource.cancel("job")
    (span,) = traces.spans
    assert (span.tokens, span["outcome"]) == ((300, 7), "cancelled")


def test_looking_at_a_stored_response_is_free(provider, traces):
    api = Responses()
    api.resource.retrieve(api.create().id)
    assert len(provider.requests) == 2
    assert len(traces.spans) == 1


def test_a_background_response_that_nobody_collects_is_estimated(provider, traces, monkeypatch):
    provider.play(QUEUED)
    Responses().create(background=True)
    monkeypatch.setattr(background_calls, "UNPOLLED_S", 0)
    background_calls.end_unpolled()
    (span,) = traces.spans
    assert (span["usage.source"], span["error.type"]) == ("estimated", "response_not_collected")
