import sys
from importlib.metadata import version

import pytest
from cli_apps import finish, started

from spanledger._cli.main import main

SETTINGS = """
services = ["*.agents.test"]

[[budget]]
name = "[red]daily[/red] :smile:"
per = "tenant.id"
window = "day"
cost_usd = 20
tokens = 5_000_000
action = "stop"
keep_back = 0.1

[prices."mine\\u001b[2J"]
input_mtok = 2.5
output_mtok = 10

[tools.search]
cost_usd = 0.005

[routes]
"llm.test/ask" = "openai_chat"

[web]
headers = { "tenant.id" = "X-Tenant" }

[store]
url = "redis://ann:hunter2@127.0.0.1:1/0"
"""


def test_it_shows_what_is_in_force_as_plain_text_without_passwords(tmp_path, monkeypatch, capsys):
    (tmp_path / "own.toml").write_text(SETTINGS)
    monkeypatch.setenv("SPANLEDGER_BUDGET", "model_calls=20")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "https://bob:hunter2@127.0.0.1:1/in?sig=hunter2")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=hunter2")
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_anthropic")
    assert main(["check", "--config", str(tmp_path / "own.toml")]) == 0
    out, err = capsys.readouterr()
    assert {line.strip() for line in out.splitlines()} >= {
        "[red]daily[/red] :smile:: cost_usd=20, tokens=5000000 per tenant.id, each day (UTC); "
        "stops, warns at 80%, keeps back 10%; work with no key shares one total",
        "default: model_calls=20 per turn; alerts, warns at 80%",
        r"mine\x1b[2j: input_mtok=2.5, output_mtok=10",
        "redis://***@127.0.0.1:1/0 (on_outage=ration)",
        f"openai: {version('openai')}, counted",
        "search: 0.005",
        "llm.test/ask: openai_chat",
        "*.agents.test",
        "tenant.id: from the header x-tenant, which only your own gateway may set",
        f"anthropic: {version('anthropic')}, turned off by OTEL_PYTHON_DISABLED_INSTRUMENTATIONS",
        "traces: https://***@127.0.0.1:1/in?*** (http/protobuf, with the headers in OTEL_EXPORTER_OTLP_HEADERS)",
        "metrics: not sent",
        "The settings are valid.",
    }
    assert "hunter2" not in out + err


def test_it_names_every_problem_and_exits_2(tmp_path, monkeypatch, capsys):
    (tmp_path / "own.toml").write_text('[[budget]]\nper = "convresation"\ntokens = 1')
    monkeypatch.setenv("SPANLEDGER_CONFIG", str(tmp_path / "own.toml"))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://bob:hunter2@127.0.0.1:port")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "gprc")
    assert main(["check"]) == 2
    out, err = capsys.readouterr()
    scope, endpoint, protocol = err.splitlines()
    assert "own.toml: budget: unknown scope 'convresation'. Did you mean 'conversation'?" in scope
    assert "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: not a collector's URL" in endpoint
    assert "OTEL_EXPORTER_OTLP_PROTOCOL: unknown protocol 'gprc'. Did you mean 'grpc'?" in protocol
    assert "valid" not in out
    assert "hunter2" not in out + err


def test_it_says_which_libraries_are_flagged_unseen_or_turned_off(tmp_path, monkeypatch, capsys):
    for name in ("cohere", "xai_sdk", "voyageai"):
        (tmp_path / f"{name}-9.0.dist-info").mkdir()
        (tmp_path / f"{name}-9.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 9.0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OTEL_PYTHON_DISABLED_INSTRUMENTATIONS", "spanledger_aiohttp")
    assert main(["check"]) == 0
    assert {line.strip() for line in capsys.readouterr().out.splitlines()} >= {
        "cohere: 9.0, flagged as unmetered",
        "xai-sdk: 9.0, flagged by its host, and counted only through LangChain or another instrumentor",
        "voyageai: 9.0, partly turned off by OTEL_PYTHON_DISABLED_INSTRUMENTATIONS",
    }


@pytest.mark.slow
def test_it_imports_no_client():
    clients = "{'openai', 'anthropic', 'langchain_core', 'langgraph', 'litellm', 'botocore', 'aiohttp', 'groq'}"
    source = f"import sys; from spanledger._cli.main import main; main(['check']); print({clients} & {{*sys.modules}})"
    with started(sys.executable, "-c", source) as process:
        assert finish(process).out.endswith("The settings are valid.\nset()\n")


TRAPS = """
[[budget]]
per = "tenant.id"
cost_usd = 1

[[budget]]
per = "tenant.id"
cost_usd = 20

[[budget]]
name = "plans"
per = "all"
tokens = 9

[[budget]]
name = "plans"
per = "all"
tokens = 1
when = { plan = ["free", "trial"] }

[prices]
"claude-sonnet-4-5" = { input_mtok = 2, output_mtok = 10, cache_read_mtok = 0.2 }
"gpt-4o" = { input_mtok = 2, output_mtok = 8 }
"gpt-4o-mini" = { input_mtok = 2, output_mtok = 8, cache_read_mtok = 2 }
"gpt-*" = { discount = 0.15 }
"free" = { input_mtok = 0, output_mtok = 0 }
"""


@pytest.mark.slow
def test_it_warns_of_settings_that_do_not_do_what_they_seem_to(tmp_path, capsys):
    (tmp_path / "own.toml").write_text(TRAPS)
    assert main(["check", "--config", str(tmp_path / "own.toml")]) == 0
    out, err = capsys.readouterr()
    assert "plans: tokens=1 for all calls, when plan is free or trial; alerts" in out
    numbered, hidden, claude, gpt = err.splitlines()
    assert "one becomes 'tenant.id-2'" in numbered
    assert "never applies" in hidden
    assert "'claude-sonnet-4-5' has no cache_write_mtok, so" in claude
    assert "'gpt-4o' has no cache_read_mtok, so those tokens cost the full input_mtok" in gpt


def test_it_shows_the_console_exporter_and_names_one_that_it_lacks(monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console,zipkin")

    main(["check"])

    shown = " ".join(capsys.readouterr().out.split())
    assert "traces: printed on stdout" in shown
    assert "traces: not sent" not in shown
    assert "has no exporter 'zipkin'" in shown
