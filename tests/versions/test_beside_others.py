"""Beside the real instrumentors of the same libraries. `make test-versions` installs them."""

import importlib
import importlib.util

import pytest
from calling import MESSAGES
from scripted_provider import agent_script

import spanledger

OFFICIAL, OPENINFERENCE = "opentelemetry.instrumentation.genai", "openinference.instrumentation"

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openinference"), reason="needs the other instrumentors")


@pytest.fixture(
    params=[
        (family, names) for family in (OFFICIAL, OPENINFERENCE) for names in ("openai", "langchain", "openai langchain")
    ],
    ids=str,
)
def others(request, traces):
    family, names = request.param
    classes = {"openai": "OpenAIInstrumentor", "langchain": "LangChainInstrumentor"}
    found = [getattr(importlib.import_module(f"{family}.{name}"), classes[name])() for name in names.split()]
    for other in found:
        other.instrument(tracer_provider=traces.tracer_provider)
    yield
    for other in reversed(found):
        other.uninstrument()


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_totals_and_budgets_count_each_call_once_and_we_warn_once(mode, others, api, provider, traces, caplog):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def search(query: str) -> str:
        """Search."""
        return api.client.chat.completions.create(model="gpt-4o-mini", messages=MESSAGES).id

    provider.script = agent_script(rounds=2)
    agent = create_agent(ChatOpenAI(model="gpt-4o", stream_usage=True), [search])
    budget = spanledger.Budget(model_calls=5, action="stop")
    with traces.tracer.start_as_current_span("job"), spanledger.turn(budget=budget) as turn:
        list(agent.stream({"messages": "Help"}, stream_mode=mode))

    billed = sum(reply.input for reply in provider.bill), sum(reply.output for reply in provider.bill)
    assert (turn.report.usage.input_tokens, turn.report.usage.output_tokens) == traces.named("job").tokens == billed
    assert (turn.report.completed, turn.report.budgets[0].used, turn.report.usage.tool_rounds) == (True, 5, 2)
    assert len(traces.of("model_call")) == 5
    assert caplog.text.count("back ends will see each call twice") == 1
