"""The Collector's archive beside tail sampling, read back by `spanledger report`."""

import gzip
import json
import subprocess

import pytest
from cli_apps import SPANLEDGER
from stack_jaeger import search
from stack_programs import eventually, running
from stack_runs import CALL_COST, demo, turns


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with running(tmp_path_factory.mktemp("stack"), "collector-tail-sampling.yaml", "collector-archive.yaml") as stack:
        yield stack


def groups(stack, service, key):
    """Each group's calls and cost. The files must be whole."""
    command = [SPANLEDGER, "report", stack.folder / "archive", "--json", "--by", f"service.name,{key}"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    found = json.loads(ran.stdout)
    assert found["total"]["exact"]
    return {g["key"][1]: (g["model_calls"], g["cost_usd"]) for g in found["groups"] if g["key"][0] == service}


def test_every_call_is_kept_through_sampling_rotation_gzip_and_a_restart(stack):
    plan = [{"name": "fine", "calls": 3, "tenant": tenant} for tenant in ("acme", "globex") for _ in range(150)]

    def archived(runs):
        each = (450 * runs, pytest.approx(450 * runs * CALL_COST))
        assert groups(stack, "month", "tenant.id") == {"acme": each, "globex": each}

    def sampled():
        assert 0 < len(search(stack, "month", {"spanledger.kind": "turn"})) < 100

    turns(stack, "month", plan)
    eventually(lambda: archived(1))
    eventually(sampled)
    (rotated, *_) = (stack.folder / "archive").glob("spans-*.jsonl")
    rotated.with_suffix(".jsonl.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    rotated.unlink()
    stack.stop("collector")
    stack.start("collector")
    turns(stack, "month", plan)
    eventually(lambda: archived(2))


def test_it_has_the_turns_and_tools_but_no_content(stack):
    demo(stack, "demo", OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="span_only")

    def whole():
        assert {tool: calls for tool, (calls, _) in groups(stack, "demo", "tool").items()} == {
            None: 9,
            "search_help": 1,
        }
        assert groups(stack, "demo", "outcome").keys() == {"completed", "failed"}

    eventually(whole)
    text = "".join(path.read_text() for path in (stack.folder / "archive").glob("*.jsonl"))
    assert "execute_tool find_order" in text
    assert not [words for words in ("late parcels", "shipped on Monday", "payment service") if words in text]
