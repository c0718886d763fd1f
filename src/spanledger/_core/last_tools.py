"""Knows by their names the tools with which a model says that its own part of the work is over."""

import re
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

# These names are so plain that they still finish a loop after one of these verbs, or after a namespace.
_UNMISTAKABLE = ("finalanswer", "finaloutput", "finalresponse", "finalresult", "structuredoutput")
_VERBS = ("generate", "give", "provide", "return", "send", "submit")
_WITH_A_VERB = frozenset(verb + name for verb in _VERBS for name in _UNMISTAKABLE)
_NAMESPACE_SEPARATOR = re.compile(r"__|[-.]")

_ONE_OF_SEVERAL_RESULTS = "final_result_"
_HANDOFF_PREFIXES = ("transferto", "transferbackto", "handoff")


def is_finishing(name: str, also_finishing: Container[str]) -> bool:
    """Return whether a loop is meant to end on this tool. `also_finishing` holds further names, in lower case."""
    lower = name.lower()
    if lower in also_finishing or lower.startswith(_ONE_OF_SEVERAL_RESULTS):
        return True

    bare = _bare(lower).removesuffix("tool")
    if bare in _FINISHING or bare in _WITH_A_VERB:
        return True
    if not bare.endswith(_UNMISTAKABLE):
        return False

    without_namespace = _NAMESPACE_SEPARATOR.split(lower)[-1]
    bare = _bare(without_namespace).removesuffix("tool")
    return bare in _UNMISTAKABLE or bare in _WITH_A_VERB


def is_handoff(name: str) -> bool:
    """Return whether this tool hands the conversation to another agent, which may have no tools."""
    return _bare(name.lower()).startswith(_HANDOFF_PREFIXES)


def _bare(name: str) -> str:
    return name.replace("_", "").replace("-", "")
