"""`reconcile` reads the same sources of traces as `report`."""

import json

import pytest
from report_formats import FORMATS, SERVICE, ScriptedJaeger
from report_output import at
from report_spans import call

from spanledger._cli.main import main

DAY_START = 1_793_577_600  # 2026-11-02
USAGE = {"object": "organization.usage.completions.result", "model": "gpt-4o", "num_model_requests": 2}
USAGE |= {"input_tokens": 200, "output_tokens": 20}
BUCKET = {"object": "bucket", "start_time": DAY_START, "end_time": DAY_START + 86_400, "results": [USAGE]}


@pytest.mark.parametrize("source", ["jaeger_page", "console", "--jaeger"])
def test_traces_from_any_source_agree_with_the_bill(tmp_path, capsys, monkeypatch, source):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    calls = [call(None, {"gen_ai.provider.name": "openai"}, **at("2026-11-02")) for _ in range(2)]
    (tmp_path / "usage.json").write_text(json.dumps({"object": "page", "data": [BUCKET], "has_more": False}))

    with ScriptedJaeger(calls) as jaeger:
        traces = ["--jaeger", jaeger.url, "--service", SERVICE]
        if source in FORMATS:
            (tmp_path / "traces").write_text(FORMATS[source](calls))
            traces = [str(tmp_path / "traces")]
        assert main(["reconcile", *traces, "--export", str(tmp_path / "usage.json"), "--tolerance", "0"]) == 0
    assert "the traces agree with the bill" in capsys.readouterr().out
