"""Tells a true count of 0 tokens from a placeholder, which a server or a library wrote because it had no count.

Each format reports the counts as it finds them, and this module judges them for all formats.
"""

from . import finish_reasons
from .facts import BATCH, TEXT_OPERATIONS, Reply

_NO_PROMPT_READ = frozenset(("load", "unload"))  # Ollama's finish reasons when it only loads or unloads the model
_GUARDRAIL = "guardrail_intervened"  # Bedrock's guardrail writes a text of its own, in place of the model's.


def has_true_usage(operation: str, reply: Reply) -> bool:
    """Return whether the reply's usage is final, and holds no 0 that cannot be true."""
    if not reply.usage or not reply.final_usage:
        return False
    if reply.usage[-1].input and reply.usage[-1].output:
        return True

    if operation == BATCH:
        # A batch may have done nothing. Its format checks the usage against the number of requests.
        return True
    if operation in TEXT_OPERATIONS:
        return _zeros_fit_the_answer(reply)
    if reply.error:
        return True
    return any(part.input or part.output or part.other_units() for part in reply.usage)


def _zeros_fit_the_answer(reply: Reply) -> bool:
    """Return whether a text reply's counts of 0 agree with what the model wrote and with how the reply ended."""
    if _GUARDRAIL in reply.finish_reasons or _GUARDRAIL in reply.hints:
        return True

    ending = finish_reasons.ending_of(reply)
    is_refused = ending.reason == "content_filtered"
    counts_input = any(part.input for part in reply.usage)
    counts_output = any(part.output for part in reply.usage)

    if counts_input:
        return counts_output or is_refused or not reply.has_output  # The words of a refusal may not be the model's.
    if counts_output or reply.has_output:
        return False

    # Nothing was counted and nothing was written, which is true only of a call that the model never began.
    if is_refused or ending.outcome in ("failed", "cancelled"):
        return True
    return not _NO_PROMPT_READ.isdisjoint(reply.finish_reasons)
