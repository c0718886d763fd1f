import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_values import JSON, seeded

from spanledger import Failure

VERSION_1 = (
    '{"v":1,"category":"rate_limit","retry":{"attempts":3,"retryable":true,"after_s":1.5},'
    '"receipts":["req_1"],"effects":"possible"}'
)
GOOD = json.loads(VERSION_1)


def test_stored_facts_open_whole():
    facts = Failure.parse(VERSION_1)
    assert (facts.category, facts.retry.after_s, facts.receipts) == ("rate_limit", 1.5, ("req_1",))
    assert facts.to_json() == VERSION_1


@pytest.mark.parametrize(
    "text",
    [
        *(
            json.dumps(GOOD | change)
            for change in (
                {"v": 2},
                {"v": True},
                {"message": "secret"},
                {"category": "secret"},
                {"category": ["secret"]},
                {"effects": None},
                {"receipts": ["a secret"]},
                {"receipts": ["r"] * 9},
                {"retry": GOOD["retry"] | {"attempts": True}},
                {"retry": GOOD["retry"] | {"after_s": float("nan")}},
                {"retry": GOOD["retry"] | {"secret": 1}},
            )
        ),
        VERSION_1.replace('"v":1', '"v":1,"v":1'),
        VERSION_1 + " " * 1024,
        "secret",
        b"\xffsecret",
        "[" * 1000,
        None,
    ],
)
def test_anything_else_is_refused_without_being_echoed(text):
    with pytest.raises(ValueError, match="invalid failure facts") as raised:
        Failure.parse(text)
    assert "secret" not in str(raised.value)
    assert raised.value.__context__ is None


@seeded
@given(st.sampled_from([*GOOD, *GOOD["retry"]]), JSON)
def test_any_value_in_any_place_is_read_back_exactly_or_refused(key, value):
    facts = GOOD | ({key: value} if key in GOOD else {"retry": GOOD["retry"] | {key: value}})
    try:
        read = Failure.parse(json.dumps(facts)).to_dict()
    except ValueError as error:
        read = str(error)
    assert read == facts or read.startswith("invalid failure facts")
