"""What providers' finish reasons mean. Only one that is known to be a normal end completes a call."""

import re
from collections.abc import Container

from .facts import Reply
from .outcome import COMPLETED, ENDED_EARLY, SUSPENDED, Ending, cancelled, failed, incomplete

STOPPED_EARLY = incomplete("stopped_early")
REFUSAL, PAUSED, UNFINISHED, AWAITS_APPROVAL = "refusal", "pause_turn", "incomplete", "awaits_approval"

# After these, the server expects to be asked to go on.
_PAUSES = (PAUSED, "compaction", "server_timeout", "continuation", "requires_continuation")
_MEANINGS = {
    COMPLETED: """
        stop stopped end end_turn end_of_turn stop_sequence stop_word word eos eos_token endoftext complete completed
        finish finished stop_criteria_met tool_calls tool_call tool_use function_call load unload null none
    """,
    incomplete("output_truncated"): """
        length limit max_tokens max_output_tokens max_len max_context model_length token_limit context_exceeded
        model_context_window_exceeded
    """,
    incomplete("content_filtered"): """
        refusal content_filter content_filtered safety recitation language blocklist prohibited_content spii escalation
        image_safety image_prohibited_content image_recitation model_armor jailbreak guardrail_intervened sensitive
        error_toxic
    """,
    # Any unknown reason means this too. These are listed so that they hold as hints, beside a gateway's plain `stop`.
    STOPPED_EARLY: f"""
        {" ".join(_PAUSES)} {UNFINISHED} malformed_function_call malformed_response malformed_tool_use
        malformed_model_output unexpected_tool_call too_many_tool_calls missing_thought_signature
        schema_enforcement_failed network_error
    """,
    failed("provider_error", "provider"): "error",
    cancelled("response_cancelled"): "cancelled",
    SUSPENDED: AWAITS_APPROVAL,
}
_ENDINGS = {word: ending for ending, words in _MEANINGS.items() for word in words.split()}
_NORMAL = frozenset(_MEANINGS[COMPLETED].split())
_REPEATED = re.compile(r"(.{3,}?)\1+")  # LangChain joins the reasons of a stream's chunks, as in `STOPSTOP`.
_MAX_LENGTH = 200


def ending_of(reply: Reply, also_normal: Container[str] = ()) -> Ending:
    """`also_normal` holds further finish reasons, in lower case, that count as a normal end."""
    if reply.error:
        return failed(reply.error, "provider")
    if reply.complete and not reply.hints and _NORMAL.issuperset(reply.finish_reasons):
        return COMPLETED
    hinted = [_meaning(hint, also_normal) for hint in reply.hints]
    unknown = COMPLETED if COMPLETED in hinted else STOPPED_EARLY
    known = [_meaning(reason, also_normal) for reason in reply.finish_reasons]
    for ending in (*known, *hinted, unknown if None in known else None):
        if ending is not None and ending is not COMPLETED:
            return ending
    return COMPLETED if reply.complete else ENDED_EARLY


def is_paused(reply: Reply) -> bool:
    return any(reason.lower() in _PAUSES for reason in (*reply.finish_reasons, *reply.hints))


def _meaning(reason: str, also_normal: Container[str]) -> Ending | None:
    word = reason[:_MAX_LENGTH].lower()
    if word in also_normal:
        return COMPLETED
    if word not in _ENDINGS:
        word = word.removeprefix("reason_")  # as xAI's own client has them
        word = repeated[1] if (repeated := _REPEATED.fullmatch(word)) else word
    return _ENDINGS.get(word)
