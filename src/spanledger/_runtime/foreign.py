"""Charges the model calls that another instrumentor traces, such as those to Bedrock or Gemini."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from .._core.budget import MODEL_CALLS, NOTHING
from .._core.facts import EMBEDDINGS, Endpoint, Prompt, Reply, Request, Usage
from .._core.faults import warn_once
from .._core.ledger import Entry
from .._otel import names
from . import billing, tree
from .calls import ModelCall
from .hold import Hold
from .operation import Operation, unfinished
from .tree import Host

traced_libraries: set[str] = set()
"""The libraries that we trace ourselves. Another instrumentor of one sees the same calls, wherever its spans stand."""

# The conventions' names, their older spelling, and OpenInference's.
_INPUT = (names.INPUT_TOKENS, "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = (names.OUTPUT_TOKENS, "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CACHE_READ = (
    names.CACHE_READ_TOKENS,
    "gen_ai.usage.cache_read_input_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE = (names.CACHE_WRITE_TOKENS, "gen_ai.usage.cache_creation.input_tokens")
_NOT_CALLS = ("invoke_agent", "invoke_workflow", "create_agent", "execute_tool", "AGENT", "CHAIN", "TOOL")


class _ForeignCall(Operation):
    """Has the other instrumentor's span for its own, and so is never ended by us."""

    kind = "model_call"

    def __init__(self, host: Host) -> None:
        super().__init__(str(getattr(host.span, "name", "")), host.site, {}, span=host.span)
        unfinished.pop(self)
        if self.parent:
            self.parent.running.pop(self)


def charge(host: Host, span: ReadableSpan) -> None:
    facts = span.attributes or {}
    operation = facts.get(names.OPERATION) or facts.get("openinference.span.kind")
    if operation in _NOT_CALLS or not any(name in facts for name in (*_INPUT, *_OUTPUT)):
        return
    scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
    if host.covered or _under_our_call(host) or any(library in scope.lower() for library in traced_libraries):
        warn_once(
            "duplicates",
            "%r traces the same model calls as spanledger. Our totals and budgets count each once, but back ends "
            "will see each call twice. Turn one off, for example with OTEL_PYTHON_DISABLED_INSTRUMENTATIONS.",
            scope,
        )
        return
    tree.cover(host.site)
    _record(_ForeignCall(host), facts, EMBEDDINGS if "embedding" in str(operation).lower() else "chat")


def _under_our_call(host: Host) -> bool:
    return any(isinstance(node, ModelCall) for node in host.above)


def _record(call: _ForeignCall, facts: Mapping[str, Any], operation: str) -> None:
    provider = _text(facts, names.PROVIDER, "gen_ai.system", "llm.provider", "llm.system") or "unknown"
    request = Request(operation, Endpoint(provider.lower()), _text(facts, names.REQUEST_MODEL), Prompt())
    usage = Usage(
        _count(facts, _INPUT), _count(facts, _OUTPUT), _count(facts, _CACHE_READ), _count(facts, _CACHE_WRITE)
    )
    reply = Reply(model=_text(facts, names.RESPONSE_MODEL, "llm.model_name"), usage=[usage])
    charges = billing.Meter(request, call.runtime.prices, None).reported(reply)
    entry = Entry(
        "provider",
        charges,
        counted=operation != EMBEDDINGS,
        path=call.path,
        depth=call.depth,
        operation=operation,
        provider=provider,
        model=charges[0].model,
        response_id=_text(facts, names.RESPONSE_ID),
    )
    call.tell(lambda totals: totals.add(entry))
    if call.scopes:
        want = (*NOTHING[:MODEL_CALLS], int(entry.counted), 0, 0)
        hold = Hold(call, want)
        hold.reserve(call.scopes, enforce=False)
        hold.settle(billing.spent(entry, call.scopes))
    call.runtime.metrics.call(entry, request.model, None, None)


def _text(facts: Mapping[str, Any], *keys: str) -> str | None:
    return next((value for key in keys if isinstance(value := facts.get(key), str) and value), None)


def _count(facts: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    return next((max(0, value) for key in keys if isinstance(value := facts.get(key), int)), 0)
