"""Reads budget keys and the conversation's id from a run's configuration."""

import sys
from collections.abc import Mapping
from typing import Any

from ..._core.facts import CONVERSATION

_CONVERSATION_KEYS = ("thread_id", "session_id", "conversation_id")
_PLAIN_TYPES = (str, int)


def keys_of(*configs: object) -> dict[str, Any]:
    """Return the keys that budgets can be kept by, such as a tenant, and the conversation's id.

    They come from the configuration of the runnable that the caller is in, and then from `configs`. Later ones win.
    """
    inherited = sys.modules["langchain_core.runnables.config"].var_child_runnable_config.get()
    keys: dict[str, Any] = {}
    conversation = None
    for config in (inherited, *configs):
        if not isinstance(config, dict):
            continue
        metadata = config.get("metadata")
        configurable = config.get("configurable")
        if not metadata and not configurable:
            continue
        if not isinstance(metadata, (dict, Mapping)):
            metadata = {}
        if not isinstance(configurable, dict):
            configurable = {}

        # Some releases copy the plain values of `configurable` into the metadata of a run's children, and some do not.
        for name, value in configurable.items():
            if type(value) in _PLAIN_TYPES:
                keys[name] = value
        keys.update(metadata)

        for name in _CONVERSATION_KEYS:
            # `configurable` comes first, as metadata that was copied from an outer graph can name that graph's thread.
            conversation_id = configurable.get(name)
            if conversation_id is None:
                conversation_id = metadata.get(name)
            if conversation_id is not None:
                conversation = conversation_id
                break

    if conversation is not None:
        keys[CONVERSATION] = conversation
    return keys


def own_config(runnable: object) -> dict[str, Any]:
    """Return a configuration that holds the metadata which a runnable was built with."""
    # A runnable may pass `getattr` on to another runnable, so we read its own fields.
    return {"metadata": vars(runnable).get("metadata")}
