"""Builds OTLP JSON by hand, with the attribute names spelled out, and runs the command on it."""

import argparse
import io
import itertools
import json

from rich.console import Console

from spanledger._cli import report
from spanledger._report.receipt import print_receipt

_ids = itertools.count(1)


def any_value(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": [any_value(item) for item in value]}}
    kind = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}[type(value)]
    return {kind: str(value) if kind == "intValue" else value}


def key_values(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items() if value is not None]


def span(name, parent=None, attributes=None, *, trace=None, **fields):
    number = next(_ids)
    return {
        "traceId": parent["traceId"] if parent else trace or f"{number * 0x9E3779B1 % 2**32:08x}{number:024x}",
        "spanId": f"{number:016x}",
        "parentSpanId": parent["spanId"] if parent else "",
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(1_700_000_000 * 10**9 + number),
        "endTimeUnixNano": str(1_700_000_001 * 10**9 + number),
        "attributes": key_values(attributes or {}),
        "status": {},
        **fields,
    }


def ours(kind, name, parent=None, attributes=None, *, outcome="completed", reason=None, **fields):
    common = {"spanledger.kind": kind, "spanledger.outcome": outcome, "spanledger.failure.reason": reason}
    return span(name, parent, common | (attributes or {}), **fields)


def turn(name="support", parent=None, attributes=None, **fields):
    return ours("turn", f"invoke_agent {name}", parent, {"gen_ai.agent.name": name} | (attributes or {}), **fields)


def call(parent=None, attributes=None, *, model="gpt-4o", tokens=(100, 10), cost=0.01, source="provider", **fields):
    facts = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, "spanledger.usage.source": source}
    if prefix := {"provider": "gen_ai.usage.", "estimated": "spanledger.usage.estimated_"}.get(source):
        facts |= {f"{prefix}input_tokens": tokens[0], f"{prefix}output_tokens": tokens[1], "spanledger.cost_usd": cost}
    return ours("model_call", f"chat {model}", parent, facts | (attributes or {}), **fields)


def third_party(parent=None, attributes=None):
    usage = {"gen_ai.request.model": "nova", "gen_ai.usage.input_tokens": 7, "gen_ai.usage.output_tokens": 3}
    return span("chat nova", parent, usage | (attributes or {}))


def budget(parent, state="exhausted", name="per-turn"):
    facts = {"state": state, "name": name, "dimension": "cost_usd", "used": 0.52, "max": 0.5, "action": "stop"}
    attributes = {f"spanledger.budget.{key}": value for key, value in facts.items()}
    status = {"code": 2} if state == "exhausted" else {}
    return ours("budget", f"budget {state}", parent, attributes, outcome=None, status=status)


def line(*spans, resource=None, scope="app"):
    scopes = [{"scope": {"name": scope}, "spans": list(spans)}]
    batch = {"resource": {"attributes": key_values(resource or {})}, "scopeSpans": scopes}
    return json.dumps({"resourceSpans": [batch]}, separators=(",", ":")) + "\n"


def write(path, spans):
    path.write_text("".join(map(line, spans)))
    return path


def run(*arguments):
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    return report.main(parser.parse_args(map(str, arguments)))


def run_json(capsys, *arguments):
    assert run("--json", *arguments) == 0
    return json.loads(capsys.readouterr().out)


def receipt(path, *, width=80, encoding="utf-8"):
    stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, newline="")
    print_receipt(path, Console(file=stream, width=width, force_terminal=False))
    stream.seek(0)
    return stream.read()


def mixed_spans():
    """Three turns and a lone embedding, with one of everything."""
    good = turn("support", attributes={"tenant.id": "acme"})
    first = call(good, tokens=(1200, 40), cost=0.0034)
    tools = ours("tool_round", "tool_round", good)
    search = ours("tool_call", "execute_tool search", tools)
    side = call(search, model="gpt-4o-mini", tokens=(300, 20), cost=0.0011)
    cached = call(good, source="cache")
    bad = turn("refund", attributes={"error.type": "KeyError", "tenant.id": "globex"}, outcome="failed")
    local = call(bad, model="local", tokens=(50, 5), cost=None)
    cut = call(bad, source="estimated", tokens=(400, 30), cost=0.0013, outcome="cancelled")
    over = turn("support", attributes={"tenant.id": "acme"}, outcome="incomplete", reason="budget_exhausted")
    large = call(over, tokens=(200_000, 2000), cost=0.52)
    stop = budget(over)
    refused = call(over, source="none", outcome="incomplete", reason="budget_exhausted")
    embed = call(None, {"gen_ai.operation.name": "embeddings"}, model="embed", tokens=(9000, None), cost=0.002)
    embed["name"] = "embeddings embed"
    return [good, first, tools, search, side, cached, bad, local, cut, over, large, stop, refused, embed]
