"""The names under which back ends read a cost. tests/versions/test_beside_vendors.py finds their real SDKs."""

import json
import typing

import openai
import pytest
from cli_apps import CALLS, SPANLEDGER, app, plainly, run, spans_in
from cli_collector import collector
from scripted_provider import Reply

import spanledger
from spanledger._config.loading import load
from spanledger._config.settings import BACKENDS
from spanledger._otel import backends, internals

PRICES = {"house*": {"input_mtok": 2, "output_mtok": 10, "cache_read_mtok": 1, "cache_write_mtok": 4}}
USAGE = {
    "prompt_tokens": 1000,
    "prompt_tokens_details": {"cached_tokens": 300, "cache_write_tokens": 200},
    "completion_tokens": 80,
    "completion_tokens_details": {"reasoning_tokens": 30},
}
COST = 0.0029  # 500 plain tokens at $2 a million, 300 read at $1, 200 written at $4, and 80 of output at $10
CACHE_CREATION = {"gen_ai.usage.cache_creation.input_tokens": 200}
ON_A_CALL = {
    "langfuse": {
        "langfuse.observation.cost_details": '{"total": 0.0029}',
        "langfuse.observation.usage_details": json.dumps(
            {
                "input": 500,
                "input_cached_tokens": 300,
                "input_cache_creation": 200,
                "output": 50,
                "output_reasoning_tokens": 30,
            }
        ),
        "langfuse.observation.model.name": "house-2",
    },
    "logfire": {"operation.cost": COST, **CACHE_CREATION},
    "mlflow": {"mlflow.llm.cost": '{"total_cost": 0.0029}'},
    "phoenix": {"llm.model_name": "house-2", **CACHE_CREATION},
    "none": {},
    None: {},
}
ON_A_CHARGE = {
    "langfuse": {"langfuse.observation.cost_details": '{"total": 0.05}', "langfuse.observation.type": "generation"},
    "logfire": {"operation.cost": 0.05},
    "mlflow": {"mlflow.llm.cost": '{"total_cost": 0.05}'},
}


def theirs(attributes):
    return {name: value for name, value in attributes.items() if name in backends.NAMES}


def ask(model="house"):
    openai.OpenAI(max_retries=0).chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("backend", ON_A_CALL)
def test_calls_and_charges_get_the_names_of_the_back_end_and_turns_get_none(backend, traces, provider):
    traces.instrument(backend=backend, prices=PRICES)
    provider.play(Reply(model="house-2", extra={"usage": USAGE}))
    with spanledger.turn("job"):
        ask()
        spanledger.charge(0.05, name="search")

    call = traces.one("model_call")
    assert (call["gen_ai.usage.cost"], call["cost_usd"]) == (COST, COST)
    assert theirs(call.attributes) == ON_A_CALL[backend]
    assert theirs(traces.one("charge").attributes) == ON_A_CHARGE.get(backend, {})
    assert theirs(traces.one("turn").attributes) == {}
    assert [span["kind"] for span in traces.spans if "gen_ai.usage.cost" in span.attributes] == ["model_call"]
    assert [span for span in traces.spans if span.get("app_keys")] == []


@pytest.mark.parametrize("backend", ["langfuse", "logfire", "mlflow"])
def test_an_unknown_cost_is_never_written_as_zero(backend, traces, provider):
    traces.instrument(backend=backend)
    provider.play(Reply(model="no-such-model"))
    ask("no-such-model")
    assert [name for name in traces.one("model_call").attributes if "cost" in name] == []


def test_a_call_that_billed_nothing_hides_no_cost_below_it_from_mlflow(traces, provider):
    traces.instrument(backend="mlflow", budgets=[spanledger.Budget(model_calls=0, action="stop")])
    with pytest.raises(spanledger.BudgetExhausted):
        ask("gpt-4o")
    assert theirs(traces.one("model_call").attributes) == {}


def test_the_setting_takes_each_back_end_of_the_table_from_a_file_a_variable_or_an_argument(tmp_path):
    literal, _ = typing.get_args(typing.get_type_hints(spanledger.instrument)["backend"])
    assert BACKENDS == (*backends.TABLE, "none") == typing.get_args(literal)

    (tmp_path / "s.toml").write_text('backend = "MLflow"')
    environ = {"SPANLEDGER_CONFIG": str(tmp_path / "s.toml")}
    assert load(environ)[0].backend == "mlflow"
    environ["SPANLEDGER_BACKEND"] = "phoenix"
    assert [load(environ)[0].backend, load(environ, backend="logfire")[0].backend] == ["phoenix", "logfire"]


def test_a_misspelt_back_end_is_named_and_refuses_no_call():
    settings, (problem,) = load({"SPANLEDGER_BACKEND": "langfuze"})
    assert problem.startswith("SPANLEDGER_BACKEND: unknown backend 'langfuze'. Did you mean 'langfuse'?")
    assert (settings.backend, settings.budget_problems) == (None, ())


def test_an_sdk_whose_spans_hide_their_processors_gets_a_warning(traces, caplog):
    span = traces.tracer.start_span("job")
    assert len(internals.processors_of(span)) == 2
    del span._span_processor
    assert internals.processors_of(span) == ()
    assert "a back end's SDK is not found" in caplog.text


SPENDS = """
import subprocess, sys
if sys.argv[1:] != ["child"]:
    spanledger.instrument(backend=sys.argv[1])
    subprocess.run([sys.executable, __file__, "child"], check=True)
with spanledger.turn("job", attributes={"tenant.id": "acme"}):
    calls(1)
    spanledger.charge(0.05, name="search")
"""


@pytest.mark.slow
def test_a_child_gets_the_setting_and_the_names_reach_the_collector_and_change_no_report(tmp_path, provider):
    provider.script = lambda asked: Reply(input=800, output=50)
    reports = {}
    for backend in ("langfuse", "none"):
        file = tmp_path / backend
        with collector() as received:
            run("--out", file, *app(tmp_path, CALLS, SPENDS), backend, env=received.environment)
        costs = [span.get("langfuse.observation.cost_details") for span in received.span_attributes]
        assert sum(json.loads(cost)["total"] for cost in costs if cost) == pytest.approx(0.105 * (backend != "none"))
        assert [span for span in spans_in(file) if span.get("app_keys")] == []

        repriced = plainly(SPANLEDGER, "report", file, "--json", "--reprice", env={"SPANLEDGER_PRICES": "gpt-4o*=5/5"})
        reports[backend] = json.loads(repriced.out)["total"]
    assert reports["langfuse"] == reports["none"]
    assert reports["none"]["cost_usd"] == pytest.approx(0.1085)


@pytest.mark.slow
def test_each_call_has_its_cost_on_one_span_when_another_instrumentor_traces_too(tmp_path, provider):
    provider.script = lambda asked: Reply(input=800, output=50)
    source = """
        from opentelemetry import trace
        usage = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 800, "gen_ai.usage.output_tokens": 50}
        costs = dict.fromkeys(["gen_ai.usage.cost", "llm.cost.total", "operation.cost"], 0.0025)
        with trace.get_tracer("other").start_as_current_span("chat", attributes=usage | costs):
            calls(1)
    """
    env = {"SPANLEDGER_BACKEND": "logfire", "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only"}
    run("--out", tmp_path / "t", *app(tmp_path, CALLS, source), env=env)
    costs = {
        span["name"]: [name for name in ("gen_ai.usage.cost", "llm.cost.total", "operation.cost") if name in span]
        for span in spans_in(tmp_path / "t")
    }
    assert costs == {"chat gpt-4o": ["gen_ai.usage.cost", "operation.cost"], "chat": []}
