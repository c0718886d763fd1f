"""Reads from a graph's loop the ids of the checkpoints at which its run pauses and resumes."""

import sys
from typing import Any

_EDITS = ("update", "fork")  # the sources of a checkpoint that the app has made from the one before it


def current_id(loop: Any) -> str:
    return str(loop.checkpoint["id"])


def resumed_from(loop: Any) -> list[str]:
    """Return the checkpoints at which the run may have paused, or nothing if the loop begins a new run.

    A reviewer may have edited the state with `update_state`, and then the pause was at the checkpoint before.
    """
    goes_on = loop.input is None or isinstance(loop.input, sys.modules["langgraph.types"].Command)
    if not (goes_on and loop.checkpoint["channel_versions"]):
        return []

    ids = [current_id(loop)]
    if loop.checkpoint_metadata.get("source") in _EDITS and loop.prev_checkpoint_config:
        ids.append(str(loop.prev_checkpoint_config["configurable"]["checkpoint_id"]))
    return ids
