"""The input that a stop budget reserves, against llama-server's count. Run with `-s` to see the errors."""

import json
import random
import statistics
import textwrap
from inspect import getsource

import openai
import pytest
from langchain_openai import ChatOpenAI

import spanledger
from spanledger._core.metering import Meter

CALLS = 7


def records(chance):
    rows = [
        {"order": chance.randrange(10**6), "total": chance.randrange(10**4) / 100, "state": "shipped"}
        for _ in range(chance.randint(1, 5))
    ]
    return json.dumps(rows)


def excerpts_of(text):
    def excerpt(chance):
        start = chance.randrange(len(text) // 2)
        return text[start : start + chance.randint(80, 500)]

    return excerpt


RESULTS = {
    "prose": excerpts_of(" ".join(statistics.correlation.__doc__.split() + random.Random.__doc__.split())),
    "json": records,
    "code": excerpts_of(getsource(textwrap.TextWrapper._wrap_chunks)),
    "japanese": lambda chance: (
        "ご注文の商品は月曜日に発送されました。金曜日までに届く予定です。" * chance.randint(1, 3)
    ),
}
RESULTS["mixed"] = lambda chance: RESULTS[chance.choice(["prose", "json", "code", "japanese"])](chance)


def through_openai(llama):
    client = openai.OpenAI(**llama.options)

    def call(messages):
        reply = client.chat.completions.create(model="local", messages=messages, max_tokens=2, temperature=0)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    return call


def through_langchain(llama):
    model = ChatOpenAI(model="local", max_tokens=2, temperature=0, **llama.options)

    def call(messages):
        reply = model.invoke(messages)
        return reply.text, reply.usage_metadata["input_tokens"]

    return call


@pytest.mark.parametrize("kind", RESULTS)
@pytest.mark.parametrize("client", [through_openai, through_langchain])
def test_from_a_loops_second_call_the_median_error_is_within_a_tenth(llama, traces, monkeypatch, client, kind):
    """A small model calls no tools, so each result comes back to it as the user's next message."""
    reserved, need = [], Meter.need
    monkeypatch.setattr(Meter, "need", lambda *given: reserved.append(need(*given).least) or need(*given))
    call, chance, counted = client(llama), random.Random(0), []
    messages = [{"role": "user", "content": "Read each result that I give you, and say what you need next."}]
    with spanledger.turn(budget=spanledger.Budget(input_tokens=10**6, action="stop")):
        for _ in range(CALLS):
            text, count = call(messages)
            counted.append(count)
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": RESULTS[kind](chance)}]
    first, *later = [
        abs(estimate.input_tokens - count) / count for estimate, count in zip(reserved, counted, strict=True)
    ]
    median = statistics.median(later)
    print(f"\n{kind}: first call {first:.1%}; later median {median:.1%}, worst {max(later):.1%}; counts {counted}")
    assert median <= 0.10
