"""When a stream is asked for its usage, and when the chunk that finishes its answer waits for that."""

import gc

import canned
import pytest
import scripted_formats as formats
from calling import CLAUDE, MESSAGES
from scripted_provider import Reply

import spanledger

USAGE = {"prompt_tokens": 90, "completion_tokens": 9}
WORD = {"choices": [{"index": 0, "delta": {"content": "Yes"}}]}
FINISH = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}


class Server:
    """Counts the events that the client has taken."""

    def __init__(self, *payloads):
        self.taken, self._events = 0, canned.events(*payloads)

    def __iter__(self):
        for event in self._events:
            self.taken += 1
            yield event


def read_to_finish(server, **options):
    client = canned.client("openai", iter(server))
    stream = client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=True, **options)
    while not next(stream).choices[0].finish_reason:
        pass
    return stream


@pytest.mark.parametrize("why", ["explicit false", "setting", "usage is on it", "usage is under a vendor's key"])
def test_with_no_usage_due_it_is_handed_on_at_once_and_the_call_still_completes(why, traces):
    traces.instrument(stream_usage=why != "setting")
    extra = {"usage is on it": {"usage": USAGE}, "usage is under a vendor's key": {"x_groq": {"usage": USAGE}}}
    server = Server(WORD, FINISH | extra.get(why, {}), {"choices": []})
    with spanledger.turn() as turn:
        stream = read_to_finish(server, **({"stream_options": {"include_usage": False}} if "false" in why else {}))
        assert server.taken == 2
    assert (turn.report.outcome, turn.report.usage.exact) == ("completed", why in extra)
    assert traces.outline() == ["invoke_agent turn", "  chat gpt-4o"]
    stream.close()


def test_anthropics_last_delta_has_its_usage_and_is_not_held(traces):
    events = [*filter(None, formats.message_events(canned.reply(CLAUDE), {}))]
    server = Server(*events)
    stream = canned.client("anthropic", iter(server)).messages.create(
        model=CLAUDE, messages=MESSAGES, max_tokens=500, stream=True
    )
    while next(stream).type != "message_delta":
        pass
    assert server.taken == len(events) - 1
    del stream
    gc.collect()
    assert (traces.outline(), traces.one("model_call").tokens) == ([f"chat {CLAUDE}"], (1000, 100))


def test_usage_that_follows_all_the_same_is_read(traces):
    final = {"choices": [], "usage": USAGE | {"completion_tokens": 12}}
    list(read_to_finish(Server(WORD, FINISH | {"usage": USAGE}, final)))
    assert traces.one("model_call").tokens == (90, 12)


def test_a_loop_that_stops_reading_at_the_finish_is_still_one_turn(api, provider, traces):
    traces.instrument(stream_usage=False)
    provider.play(Reply(tools=["search"]))
    chunks, stream = [], api.create(tools=["search"], stream=True)
    while not (chunks and chunks[-1].choices[0].finish_reason):
        chunks.append(next(stream))
    api.create(MESSAGES + api.answers(api.streamed_requests(chunks)), ["search"])
    assert (traces.one("turn")["outcome"], traces.one("turn")["total.model_calls"]) == ("completed", 2)


def test_the_apps_own_bad_option_does_not_turn_usage_off(api, provider, traces):
    def script(asked):
        bad = "typo" in asked.body.get("stream_options", {})
        return Reply(status=400, error="Unknown parameter: stream_options.typo") if bad else Reply()

    provider.script = script
    with pytest.raises(api.module.BadRequestError):
        api.create(stream=True, stream_options={"typo": True})
    list(api.create(stream=True))
    traces.check_bill(provider)


def test_one_model_that_refuses_the_option_does_not_turn_it_off_for_another(api, provider, traces):
    def script(asked):
        refuses = asked.body["model"] == "old" and "stream_options" in asked.body
        return Reply(status=400, error="Unknown parameter: stream_options") if refuses else Reply()

    provider.script = script
    for model in ("old", "old", "gpt-4o"):
        list(api.create(stream=True, model=model))
    assert ["stream_options" in asked.body for asked in provider.requests] == [True, False, False, True]
