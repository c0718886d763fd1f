import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from scripted_provider import Reply

import spanledger


def total(traces, metric, **labels):
    wanted = set(labels.values())
    return sum(value for found, value in traces.points(metric) if wanted <= set(found.values()))


@pytest.mark.parametrize("sampler", [None, ALWAYS_OFF], ids=["sampled", "sampled out"])
def test_the_metrics_equal_the_bill(sampler, api, provider, traces):
    traces.instrument(sampler=sampler, budgets=[spanledger.Budget(name="cap", model_calls=1, per="tenant.id")])
    provider.play(Reply(input=1000, output=100), Reply(input=3000, output=300, cached=800, truncated=True))
    for _ in range(2):
        with spanledger.turn(attributes={"tenant.id": "acme"}):
            api.create()

    assert total(traces, "gen_ai.client.token.usage", type="input", model="gpt-4o-2024-08-06") == 4000
    assert total(traces, "gen_ai.client.token.usage", type="output") == 400
    assert total(traces, "gen_ai.client.operation.duration", provider="openai") > 0
    assert total(traces, "spanledger.cost") == pytest.approx(0.013)
    assert total(traces, "spanledger.cached_tokens", model="gpt-4o") == 800
    assert total(traces, "spanledger.turns", outcome="completed") == 1
    assert total(traces, "spanledger.turns", outcome="incomplete", reason="output_truncated") == 1
    for state in ("warning", "exhausted"):
        assert total(traces, "spanledger.budget.events", name="cap", state=state) == 1
    assert "acme" not in str(traces.points("spanledger.budget.events"))


def test_estimated_and_unpriced_calls_are_counted_apart(api, provider, traces):
    provider.play(Reply(reports_usage=False), Reply(input=5, output=0))
    api.create()
    api.create(model="our-own-model")
    assert total(traces, "gen_ai.client.token.usage") == 5
    assert [total(traces, "spanledger.inexact_calls", why=why) for why in ("estimated", "unpriced")] == [1, 1]
