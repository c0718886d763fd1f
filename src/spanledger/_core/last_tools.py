"""Knows by their names the tools with which a model says that its own part of the work is over."""

from collections.abc import Container

# The names are in lower case and have no `_` or `-`, so that `final_answer` and `FinalAnswer` are one name.
_FINISHING = frozenset((
    "answer", "finalanswer", "finaloutput", "finalresponse", "finalresult",
    "submit", "submitanswer", "submitfinalanswer", "submitresult", "submitsolution",
    "done", "taskdone", "finish", "finished", "finishtask", "terminate",
    "attemptcompletion", "completetask", "taskcomplete", "taskcompleted",
    # Libraries add these for structured output.
    "jsontoolcall", "setmodelresponse", "structuredoutput",
))  # fmt: skip
_ONE_OF_SEVERAL_RESULTS = "final_result_"
_HANDOFF_PREFIXES = ("transferto", "transferbackto", "handoff")


def is_finishing(name: str, also_finishing: Container[str]) -> bool:
    """Return whether a loop is meant to end on this tool. `also_finishing` holds further names, in lower case."""
    lower = name.lower()
    return _bare(lower) in _FINISHING or lower in also_finishing or lower.startswith(_ONE_OF_SEVERAL_RESULTS)


def is_handoff(name: str) -> bool:
    """Return whether this tool hands the conversation to another agent, which may have no tools."""
    return _bare(name.lower()).startswith(_HANDOFF_PREFIXES)


def _bare(name: str) -> str:
    return name.replace("_", "").replace("-", "")
