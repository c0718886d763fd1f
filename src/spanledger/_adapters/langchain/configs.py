"""Reads budget keys and the conversation from a run's configuration."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ..._otel import names
from ..wire.values import table

_CONVERSATION_KEYS = ("thread_id", "session_id", "conversation_id")


def keys_of(*configs: object) -> dict[str, Any]:
    """The metadata of these configurations, and of the runnable that the caller is in. Later ones win."""
    inherited = sys.modules["langchain_core.runnables.config"].var_child_runnable_config.get()
    keys: dict[str, Any] = {}
    conversation = None
    for config in map(table, (inherited, *configs)):
        metadata, configurable = config.get("metadata"), table(config.get("configurable"))
        metadata = metadata if isinstance(metadata, (dict, Mapping)) else {}
        if not (metadata or configurable):
            continue
        # Some releases copy these into the metadata of a run's children, and some do not.
        keys.update({name: value for name, value in configurable.items() if type(value) in (str, int)})
        keys.update(metadata)
        # Metadata that was copied from an outer graph can still name that graph's thread.
        named = _conversation(configurable, metadata)
        conversation = conversation if named is None else named
    if conversation is not None:
        keys[names.CONVERSATION] = conversation
    return keys


def own(runnable: object) -> dict[str, Any]:
    """The metadata that a runnable was built with, as a configuration. `getattr` may be passed on to another."""
    return {"metadata": vars(runnable).get("metadata")}


def _conversation(configurable: Mapping[str, Any], metadata: Mapping[str, Any]) -> object:
    for name in _CONVERSATION_KEYS:
        for source in (configurable, metadata):
            if (value := source.get(name)) is not None:
                return value
    return None
