"""What a stop budget reserves. tests/real_model holds the same estimate against a real tokenizer."""

import base64
import json
import random

import pytest
from budget_apps import HELLO, TOOLS, ask, tool_loop
from scripted_provider import Reply

import spanledger
from spanledger import Budget
from spanledger._core.metering import Meter


@pytest.fixture
def reserved(traces, monkeypatch):
    """The input and output tokens that each call of the test's one turn needed."""
    seen, need_of = [], Meter.need

    def noting(*arguments):
        need, is_priced = need_of(*arguments)
        seen.append((need.expected.input_tokens, need.expected.output_tokens))
        return need, is_priced

    monkeypatch.setattr(Meter, "need", noting)
    with spanledger.turn(budget=Budget(tokens=10**9, action="stop")):
        yield seen


@pytest.mark.parametrize(("overhead", "characters_per_token"), [(0, 4), (900, 4), (0, 1.5), (300, 8)])
def test_a_loop_learns_the_providers_overhead_and_tokenizer(provider, client, reserved, overhead, characters_per_token):
    def script(asked):
        counted = overhead + round(len(json.dumps(asked.messages)) / characters_per_token)
        return Reply(tools=["search"] * (asked.rounds < 6), input=counted)

    provider.script = script
    tool_loop(client, lambda: "The parcel left the depot on Monday morning. " * 12)
    errors = [abs(given / reply.input - 1) for (given, _), reply in zip(reserved, provider.bill, strict=True)]
    assert len(errors) == 7
    assert max(errors[2:]) < 0.05


def test_a_prompt_that_a_new_turn_sends_again_is_expected_to_count_as_before(provider, client, reserved):
    provider.play(Reply(input=700), Reply(input=700))
    for content in ("Hello", "Hello", "Howdy"):
        with spanledger.turn():
            ask(client, messages=[{"role": "user", "content": content}])

    first, again, other = (given for given, _ in reserved)
    assert (again, other) == (700, first)


def test_a_reply_with_no_small_cap_is_expected_to_be_as_long_as_such_replies_lately_were(provider, client, reserved):
    provider.play(*(Reply(output=written) for written in (40, 7, 440, 140, 140)))
    for cap in (None, 4096, None, 4097, None):
        ask(client, max_tokens=cap)
    assert [written for _, written in reserved] == [4096, 4096, 40, 140, 140]


def test_the_guess_at_a_reply_is_for_each_choice_and_never_above_its_cap(provider, client, reserved):
    provider.play(Reply(output=18_000), Reply(output=9000))
    ask(client, n=2)
    ask(client)
    ask(client, max_tokens=5000, n=3)
    assert [written for _, written in reserved] == [8192, 9000, 15_000]


def test_a_side_call_does_not_disturb_the_loop_and_a_fallback_goes_on_from_it(provider, client, reserved):
    provider.play(Reply(input=5000), Reply(input=9))
    ask(client, tools=TOOLS)
    ask(client)
    ask(client, tools=TOOLS)
    provider.play(Reply(input=5000))
    ask(client, tools=TOOLS)
    ask(client, tools=TOOLS, model="gpt-4o-mini")
    _, side, again, _, fallback = (given for given, _ in reserved)
    assert side < 20
    assert again == fallback == 5000


def test_history_that_the_server_holds_is_reserved_for(provider, client, reserved):
    provider.play(Reply(input=5000, output=300))
    first = client.responses.create(model="gpt-4o", input="Hello")
    client.responses.create(model="gpt-4o", input="Go on", previous_response_id=first.id)
    assert 5300 < reserved[1][0] < 5320


def test_an_image_is_not_measured_by_its_base64_text(client, reserved):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A1" * 100_000}}
    ask(client, messages=[*HELLO, {"role": "user", "content": [image]}])
    assert 800 < reserved[0][0] < 820


ENCODED = base64.b64encode(random.Random(0).randbytes(150_000)).decode()


@pytest.mark.parametrize(
    "item",
    [
        {"type": "computer_call_output", "output": {"type": "screen", "image_url": f"data:image/png;base64,{ENCODED}"}},
        {"type": "image_generation_call", "result": ENCODED},
        {"role": "user", "content": [{"inline_data": {"mime_type": "video/mp4", "data": ENCODED}}]},
        {"role": "user", "content": "", "images": [base64.encodebytes(base64.b64decode(ENCODED)).decode()]},
    ],
)
def test_media_is_known_by_its_encoding_in_any_block(item, client, reserved):
    client.responses.create(model="gpt-4o", input=[item])
    assert 800 < reserved[0][0] < 820


def test_base64_that_is_sent_as_text_is_measured_as_text(client, reserved):
    ask(client, messages=[{"role": "user", "content": ENCODED}])
    assert reserved[0][0] > 50_000


PDF = {"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}


@pytest.mark.parametrize(("first", "billed"), [(PDF, 40_000), (PDF, 3000), (HELLO[0], 40_000)])
def test_what_the_provider_added_to_one_prompt_counts_only_for_those_that_go_on_from_it(
    first, billed, provider, client, reserved
):
    system, text = {"role": "system", "content": "Help."}, {"role": "user", "content": "some plain words " * 300}
    provider.script = lambda asked: Reply(input=billed * (first in asked.messages) + 1100 * (text in asked.messages))
    for messages in ([system, first], [system, first, text], [system, text]):
        ask(client, messages=messages)
    _, going_on, unrelated = (given for given, _ in reserved)
    assert going_on == pytest.approx(billed + 1100, abs=50)
    assert unrelated == pytest.approx(1100, abs=50)
