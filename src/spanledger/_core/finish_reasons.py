"""Maps providers' finish reasons to endings. Only a reason that is known to be a normal end completes a call."""

import re
from collections.abc import Container

from .facts import Reply
from .outcome import COMPLETED, ENDED_EARLY, SUSPENDED, Ending, cancelled, failed, incomplete

STOPPED_EARLY = incomplete("stopped_early")

REFUSAL = "refusal"
PAUSED = "pause_turn"
UNFINISHED = "incomplete"
AWAITS_APPROVAL = "awaits_approval"

# After one of these reasons, the server expects to be asked to go on.
_PAUSES = (PAUSED, "compaction", "server_timeout", "continuation", "requires_continuation")

_REASONS_BY_ENDING = {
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
    # An unknown finish reason has this ending too, but an unknown hint is ignored. These words are listed so that they
    # also count as hints, beside a gateway's plain `stop`.
    STOPPED_EARLY: f"""
        {" ".join(_PAUSES)} {UNFINISHED} malformed_function_call malformed_response malformed_tool_use
        malformed_model_output unexpected_tool_call too_many_tool_calls missing_thought_signature
        schema_enforcement_failed network_error
    """,
    failed("provider_error", "provider"): "error",
    cancelled("response_cancelled"): "cancelled",
    SUSPENDED: AWAITS_APPROVAL,
}
_ENDING_BY_REASON = {reason: ending for ending, reasons in _REASONS_BY_ENDING.items() for reason in reasons.split()}
_NORMAL_REASONS = frozenset(_REASONS_BY_ENDING[COMPLETED].split())

_REPEATED_WORD = re.compile(r"(.{3,}?)\1+")  # LangChain joins the reasons of a stream's chunks, as in `STOPSTOP`.
_MAX_REASON_LENGTH = 200


def ending_of(reply: Reply, also_normal: Container[str] = ()) -> Ending:
    """Return how a reply ended. `also_normal` holds further finish reasons, in lower case, that are a normal end."""
    if reply.error:
        return failed(reply.error, "provider")
    if reply.complete and not reply.hints and _NORMAL_REASONS.issuperset(reply.finish_reasons):
        return COMPLETED

    from_hints = [_look_up(hint, also_normal) for hint in reply.hints]
    from_reasons = [_look_up(reason, also_normal) for reason in reply.finish_reasons]
    for ending in from_reasons + from_hints:
        if ending is not None and ending is not COMPLETED:
            return ending

    # An unknown finish reason is a normal end only if a hint says so.
    if None in from_reasons and COMPLETED not in from_hints:
        return STOPPED_EARLY
    return COMPLETED if reply.complete else ENDED_EARLY


def is_paused(reply: Reply) -> bool:
    """Return whether the server has paused, and expects to be asked to go on."""
    return any(reason.lower() in _PAUSES for reason in (*reply.finish_reasons, *reply.hints))


def _look_up(reason: str, also_normal: Container[str]) -> Ending | None:
    """Return the ending that a finish reason or a hint stands for, or None if the word is unknown."""
    word = reason[:_MAX_REASON_LENGTH].lower()
    if word in also_normal:
        return COMPLETED

    if word not in _ENDING_BY_REASON:
        word = word.removeprefix("reason_")  # xAI's own client adds this prefix.
        repeated = _REPEATED_WORD.fullmatch(word)
        if repeated:
            word = repeated[1]
    return _ENDING_BY_REASON.get(word)
