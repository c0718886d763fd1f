import importlib
import json

import pytest
from calling import MESSAGES, QUESTION, SCHEMA, done, drained, each_api
from scripted_provider import Reply

import spanledger
from spanledger._otel.content import logs_api

SETTING = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


async def converse(api, provider):
    provider.play(Reply(tools=[("search", {"query": "a private query"})]), Reply("a private answer"))

    @spanledger.tool
    def search(query):
        raise KeyError("a private error")

    with spanledger.turn():
        requests = api.requests(await done(api.create(tools=["search"])))
        with pytest.raises(KeyError):
            search(query="a private query")
        await drained(await done(api.create(MESSAGES + api.answers(requests), ["search"], stream=True)))


@each_api()
async def test_nothing_private_leaves_by_default(api, provider, traces):
    await converse(api, provider)
    exported = "".join(span.raw.to_json() for span in traces.spans)
    assert len(traces.spans) == 5
    assert not any(word in exported for word in ("private", "scripted-key", "Traceback"))


@each_api()
async def test_the_standard_setting_puts_content_on_spans(api, provider, traces, monkeypatch):
    monkeypatch.setenv(SETTING, " Span_Only ")
    traces.instrument()
    await converse(api, provider)

    asking, answering = traces.of("model_call")
    sent = json.loads(answering["gen_ai.input.messages"])
    assert sent[0] == {"role": "user", "parts": [{"type": "text", "content": QUESTION}]}
    assert sent[-1]["parts"] == [{"type": "tool_call_response", "id": "call-1-0", "response": "a private result"}]
    assert "a private query" in asking["gen_ai.output.messages"]
    assert json.loads(answering["gen_ai.output.messages"])[0]["parts"][0]["content"] == "a private answer"
    tool = traces.one("tool_call")
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"query": "a private query"}
    assert "a private error" in tool.raw.events[0].attributes["exception.message"]


def test_content_can_go_in_events_alone(api, traces, monkeypatch):
    sdk = importlib.import_module(logs_api().__name__.replace(".", ".sdk."))
    export = importlib.import_module(f"{sdk.__name__}.export")
    exporter, logs = export.InMemoryLogRecordExporter(), sdk.LoggerProvider(shutdown_on_exit=False)
    logs.add_log_record_processor(export.SimpleLogRecordProcessor(exporter))
    monkeypatch.setattr(logs_api(), "get_logger", logs.get_logger)
    monkeypatch.setenv(SETTING, "EVENT_ONLY")
    traces.instrument()
    api.create()

    (event,) = [found.log_record for found in exporter.get_finished_logs()]
    assert QUESTION in str(event.attributes["gen_ai.input.messages"])
    assert event.span_id == traces.one("model_call").raw.context.span_id
    assert QUESTION not in traces.one("model_call").raw.to_json()


@each_api()
async def test_tool_definitions_follow_the_conventions_schema(api, provider, traces, monkeypatch):
    monkeypatch.setenv(SETTING, "span_only")
    traces.instrument()
    remote = {"type": "mcp", "server_label": "shop", "authorization": "a private key"}
    await done(api.resource.create(**api.arguments(), tools=[api.tool("search"), remote]))
    assert json.loads(traces.one("model_call")["gen_ai.tool.definitions"]) == [
        {"type": "function", "name": "search", "description": None, "parameters": SCHEMA},
        {"type": "mcp", "name": "shop"},
    ]


@pytest.mark.parametrize("value", ["true", " TRUE ", "1"])
async def test_true_warns_and_captures_nothing(value, api, provider, traces, monkeypatch, caplog):
    monkeypatch.setenv(SETTING, value)
    traces.instrument()
    await converse(api, provider)
    assert "private" not in "".join(span.raw.to_json() for span in traces.spans)
    assert caplog.text.count("does not say where to put content") == 1


def test_temperature_and_top_p_are_doubles(api, traces):
    api.create(temperature=0, top_p=1)
    call = traces.one("model_call")
    assert [repr(call[f"gen_ai.request.{name}"]) for name in ("temperature", "top_p")] == ["0.0", "1.0"]
