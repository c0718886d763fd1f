"""Runs the programs of docs/own-provider.md as they stand, and reads the spans that their exporters print."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripted_provider import Reply

GUIDE = (Path(__file__).parents[2] / "docs" / "own-provider.md").read_text("utf-8")
EVERY_LIBRARY, SECOND_PROVIDER = re.findall(r"^```python\n(.*?)^```", GUIDE, re.M | re.S)
ADDING_THE_PROCESSOR = "jobs_provider.add_span_processor(BudgetSpanProcessor())\n"

# At list prices, 1,000 tokens in and 100 out cost this much.
GPT_4O_USD = 0.0025 + 0.001
GPT_4O_MINI_USD = 0.00015 + 0.00006
ONE_CALL = (1, 1000, 100, pytest.approx(GPT_4O_USD), True)


@pytest.fixture
def run(provider, tmp_path):
    """Run a program with no launcher, and return its exported spans by name."""
    provider.script = lambda asked: Reply(input=1000, output=100, tools=asked.tools)

    def run(program, alerts=0):
        ran = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert ran.returncode == 0, ran.stderr
        assert [line.startswith("spanledger: Budget") for line in ran.stderr.splitlines()] == [True] * alerts
        spans = [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", ran.stdout, re.M | re.S)]
        by_name = {span["name"]: span for span in spans}
        assert len(by_name) == len(spans)
        return by_name

    return run


def totals_of(span):
    names = ("model_calls", "input_tokens", "output_tokens", "cost_usd", "exact")
    return tuple(span["attributes"].get(f"spanledger.total.{name}") for name in names)


@pytest.mark.parametrize("adds_a_second_processor", [False, True])
def test_the_apps_span_has_the_totals_and_gives_its_tenant_to_the_budget(run, adds_a_second_processor):
    program = f"import spanledger\n{EVERY_LIBRARY}"
    if adds_a_second_processor:
        program = program.replace("daily =", "provider.add_span_processor(spanledger.BudgetSpanProcessor())\ndaily =")
    cost = GPT_4O_USD + GPT_4O_MINI_USD
    spans = run(f"{program}\nassert abs(spanledger.account('daily', 'acme').status()[0].used - {cost}) < 1e-9")

    ticket = spans.pop("answer ticket")
    assert totals_of(ticket) == (2, 2000, 200, pytest.approx(cost), True)
    assert spans.keys() == {"chat gpt-4o-mini", "chat gpt-4o"}
    for name, cost_usd in (("chat gpt-4o-mini", GPT_4O_MINI_USD), ("chat gpt-4o", GPT_4O_USD)):
        call = spans[name]["attributes"]
        assert spans[name]["parent_id"] == ticket["context"]["span_id"]
        assert (call["gen_ai.usage.input_tokens"], call["gen_ai.usage.output_tokens"]) == (1000, 100)
        assert (call["spanledger.cost_usd"], call["tenant.id"]) == (pytest.approx(cost_usd), "acme")


def test_the_budget_refuses_the_tenant_once_it_is_spent(run, provider):
    run(
        f"""{EVERY_LIBRARY}
import contextlib, spanledger
spanledger.account("daily", "acme").set_limits(cost_usd=0.001)
for tenant, model in (("acme", "gpt-4.1"), ("globex", "gpt-4.1-mini")):
    with contextlib.suppress(spanledger.BudgetExhausted):
        with provider.get_tracer("shop").start_as_current_span(tenant, attributes={{"tenant.id": tenant}}):
            client.responses.create(model=model, input="Again.")
""",
        alerts=2,
    )
    assert [asked.model for asked in provider.requests] == ["gpt-4o-mini", "gpt-4o", "gpt-4.1-mini"]


@pytest.mark.parametrize(
    ("processor", "totals"),
    [(ADDING_THE_PROCESSOR, ONE_CALL), ("", (None,) * 5)],
    ids=["with the processor", "without it"],
)
def test_a_second_providers_outer_span_has_totals_only_with_the_processor(run, processor, totals):
    spans = run(SECOND_PROVIDER.replace(ADDING_THE_PROCESSOR, processor))
    assert spans.keys() == {"nightly digest", "summarise", "chat gpt-4o"}
    assert spans["chat gpt-4o"]["parent_id"] == spans["summarise"]["context"]["span_id"]
    assert totals_of(spans["summarise"]) == ONE_CALL
    assert totals_of(spans["nightly digest"]) == totals


def test_the_processor_charges_a_call_that_another_instrumentor_traces(run):
    spans = run(f"""{SECOND_PROVIDER}
usage = {{"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}}
call = {{"gen_ai.operation.name": "chat", "gen_ai.provider.name": "openai", "gen_ai.request.model": "gpt-4o-mini"}}
with tracer.start_as_current_span("other job"):
    jobs_provider.get_tracer("vendor").start_span("vendor's call", attributes=call | usage).end()
""")
    assert totals_of(spans["other job"]) == (1, 1000, 100, pytest.approx(GPT_4O_MINI_USD), True)


def test_the_processor_ends_an_open_loop_with_the_root_span(run):
    spans = run(f"""{SECOND_PROVIDER}
with tracer.start_as_current_span("loop job"):
    openai.OpenAI().responses.create(model="gpt-4.1", input="Look.", tools=[{{"type": "function", "name": "search"}}])
provider.force_flush()
print('{{\\n"name": "before the exit"\\n}}')
""")
    names = list(spans)
    assert names.index("invoke_agent loop") < names.index("before the exit")
    assert spans["invoke_agent loop"]["attributes"]["spanledger.outcome"] == "incomplete"
