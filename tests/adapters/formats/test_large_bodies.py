"""A large body is read as it passes. `benchmarks/large_body.py` measures the memory."""

import gzip
import json

import canned
import pytest
from hypothesis import given
from hypothesis import strategies as st
from json_values import seeded

from spanledger._adapters.formats import large_json
from spanledger._adapters.formats.large_json import JsonPruner

BULKY = ("embedding", "logprobs", "data", "result")
TEXT = st.text('ab"\\[]{}:, é\n', max_size=12)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(BULKY) | TEXT, inner, max_size=3),
    max_leaves=12,
)


def without_bulk(value):
    if isinstance(value, dict):
        return {key: without_bulk(item) for key, item in value.items() if key not in BULKY}
    return [without_bulk(item) for item in value] if isinstance(value, list) else value


def pruned(value, step, **options):
    data, pruner = json.dumps(value, ensure_ascii=False, **options).encode(), JsonPruner()
    for at in range(0, len(data), step):
        pruner.feed(data[at : at + step])
    return json.loads(pruner.text())


@seeded
@given(VALUES, st.integers(1, 40), st.sampled_from([None, 1]))
def test_all_but_the_bulk_is_kept_however_the_bytes_are_cut(value, step, indent):
    assert without_bulk(pruned([value], step, indent=indent)) == without_bulk([value])


@pytest.mark.parametrize("step", [7, 64, 10_000])
@pytest.mark.parametrize("filler", ["A", "\\", '"', "é"])
def test_a_long_string_is_let_go_wherever_it_is_cut(filler, step, monkeypatch):
    monkeypatch.setattr(large_json, "MAX_STRING", 50)
    kept = pruned({"text": filler * 1000, "usage": 7}, step)
    assert (kept["usage"], len(kept["text"]) <= 50) == (7, True)


@pytest.mark.parametrize("how", ["parsed", "bytes", "compressed bytes"])
def test_many_vectors_are_counted_without_being_parsed(how, traces, monkeypatch):
    vectors = [{"index": n, "embedding": [0.0123456789] * 3072} for n in range(60)]
    data = json.dumps({"data": vectors, "model": "text-embedding-3-large", "usage": {"prompt_tokens": 7}}).encode()
    sent = gzip.compress(data) if "compressed" in how else data
    headers = {"content-type": "application/json", **({"content-encoding": "gzip"} if "compressed" in how else {})}
    pieces = (sent[at : at + 65536] for at in range(0, len(sent), 65536))
    embeddings, sizes, text = canned.client("openai", pieces, headers=headers).embeddings, [], JsonPruner.text
    monkeypatch.setattr(JsonPruner, "text", lambda pruner: sizes.append(len(text(pruner))) or text(pruner))

    arguments = {"model": "text-embedding-3-large", "input": "x", "encoding_format": "float"}
    if how == "parsed":
        assert len(embeddings.create(**arguments).data) == 60
    else:
        with embeddings.with_streaming_response.create(**arguments) as response:
            assert b"".join(response.iter_bytes()) == data
    assert traces.one("model_call").tokens == (7, 0)
    assert max(sizes) < 200


def test_a_large_reply_keeps_its_finish_reason(traces):
    logprobs = {"content": [{"token": "]", "logprob": -0.5, "bytes": [93], "top_logprobs": []}] * 20_000}
    canned.send(canned.chat(finish="length", choice={"logprobs": logprobs}))
    assert (traces.outline(), traces.one("model_call").tokens) == (["chat gpt-4o [output_truncated]"], (1000, 100))


def test_a_body_that_is_too_large_to_read_is_flagged(traces, monkeypatch, swallowed_faults):
    monkeypatch.setattr(large_json, "MAX_KEPT", 1000)
    canned.send(canned.chat(extra={"other": ["word"] * 200_000}))
    assert (traces.outline(), traces.one("model_call")["usage.source"]) == (["chat gpt-4o [unverified]"], "estimated")
    assert swallowed_faults.pop("read usage")
