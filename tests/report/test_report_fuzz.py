import contextlib
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_spans import call, line, mixed_spans, ours, receipt, run, write

from spanledger._report.reader import TraceReader
from spanledger._report.tree_rows import CallTree

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
SAMPLE = line(*mixed_spans())
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["intValue", "values", "x"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "t"


def is_read_or_refused(path):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run(path, "--json", "--by", "tenant.id")
    if status == 0:
        json.loads(out.getvalue(), parse_constant=pytest.fail)
    else:
        assert (status, out.getvalue()) == (2, "")
        assert str(path) in err.getvalue()
    assert receipt(path, encoding="ascii").replace("\n", "").isprintable()


def slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@seeded
@given(st.integers(0, len(SAMPLE)), st.integers(0, len(SAMPLE)), st.binary(max_size=20))
def test_damaged_bytes_are_read_or_refused(path, start, end, noise):
    path.write_bytes(SAMPLE[:start].encode() + noise + SAMPLE[end:].encode())
    is_read_or_refused(path)


@seeded
@given(st.randoms(use_true_random=True), st.lists(json_values, min_size=1, max_size=3))
def test_any_value_in_any_field_is_read_or_refused(path, random, values):
    request = json.loads(SAMPLE)
    for value in values:
        owner, key = random.choice(list(slots(request)))
        owner[key] = value
    path.write_text(json.dumps(request) + "\n")
    is_read_or_refused(path)


@seeded
@given(st.randoms(use_true_random=True), json_values)
def test_any_value_in_one_span_leaves_the_others_of_its_line(path, random, value):
    spans = mixed_spans()
    owner, key = random.choice(list(slots(spans)))
    owner[key] = value
    path.write_text(line(call(model="first", cost=1.0), *spans, call(model="last", cost=2.0)))
    out = io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
        assert run(path, "--json", "--reprice", "--html", path.with_name("page.html")) == 0
    costs = {group["key"]: group["cost_usd"] for group in json.loads(out.getvalue())["groups"]}
    assert (costs["first"], costs["last"]) == (1, 2)


@seeded
@given(st.randoms(use_true_random=True), st.integers(1, 120), st.integers(1, 40))
def test_any_parentage_keeps_the_total_and_the_row_limit(path, random, size, limit):
    spans = [
        call(cost=1.0, trace="1" * 32)
        if number % 2 == 0
        else ours(random.choice(["turn", "tool_call"]), "x", trace="1" * 32, outcome=random.choice(["failed", None]))
        for number in range(size)
    ]
    for span in spans:
        span["parentSpanId"] = random.choice([*spans, {"spanId": "f" * 16}])["spanId"]
    tree = CallTree(limit)
    with TraceReader() as reader:
        reader.read(write(path, spans))
        for root in reader.trees():
            tree.add(root)
    rows = tree.rows()
    assert len(rows) <= limit
    assert sum(row.spend.cost_usd for row in rows if not row.guide) == (size + 1) // 2
