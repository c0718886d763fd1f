"""Reads budget keys and the conversation from a run's configuration."""

import sys
from collections.abc import Mapping
from typing import Any

from ..._core.facts import CONVERSATION

_CONVERSATION_KEYS = ("thread_id", "session_id", "conversation_id")
_PLAIN = (str, int)


def keys_of(*configs: object) -> dict[str, Any]:
    """The metadata of these configurations, and of the runnable that the caller is in. Later ones win."""
    inherited = sys.modules["langchain_core.runnables.config"].var_child_runnable_config.get()
    keys: dict[str, Any] = {}
    conversation = None
    for config in (inherited, *configs):
        if not isinstance(config, dict):
            continue
        metadata, configurable = config.get("metadata"), config.get("configurable")
        if not (metadata or configurable):
            continue
        metadata = metadata if isinstance(metadata, (dict, Mapping)) else {}
        configurable = configurable if isinstance(configurable, dict) else {}
        # Some releases copy these into the metadata of a run's children, and some do not.
        if configurable:
            keys |= {name: value for name, value in configurable.items() if type(value) in _PLAIN}
        keys.update(metadata)
        for name in _CONVERSATION_KEYS:
            # Metadata that was copied from an outer graph can still name that graph's thread.
            if (named := configurable.get(name)) is not None or (named := metadata.get(name)) is not None:
                conversation = named
                break
    if conversation is not None:
        keys[CONVERSATION] = conversation
    return keys


def own(runnable: object) -> dict[str, Any]:
    """The metadata that a runnable was built with, as a configuration. `getattr` may be passed on to another."""
    return {"metadata": vars(runnable).get("metadata")}
