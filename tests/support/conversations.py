"""What must hold of a conversation's prompts after a refusal."""

import json
import re

from spanledger import Budget

NAME = "secret-allowance"
_ANSWERS = ("tool_call_id", "tool_use_id")


def cap(**limits):
    """Return a stop budget per turn, whose name shows wherever its refusal is quoted."""
    return Budget(name=NAME, action="stop", **limits)


def check_prompts(provider):
    """Check that each tool call in each prompt has one result, as providers demand, and that none names the budget."""
    for asked in provider.requests:
        assert not re.search(rf"{NAME}|\$\d", json.dumps(asked.body))
        if asked.earlier:  # The provider holds the calls.
            continue
        calls = []
        results = []
        for part in _parts(asked.messages):
            if part.get("type") in ("function", "function_call", "tool_use"):
                calls.append(part.get("call_id") or part["id"])
            elif part.get("type") == "function_call_output":
                results.append(part["call_id"])
            elif "functionCall" in part:
                calls.append(part["functionCall"]["name"])
            elif "functionResponse" in part:
                results.append(part["functionResponse"]["name"])
            results += [part[key] for key in _ANSWERS if key in part]
        assert sorted(calls) == sorted(results), asked.messages


def last_prompt(provider):
    return json.dumps(provider.requests[-1].messages)


def _parts(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
