"""Traces the runs of agent-framework-core."""

from ..._patching import Table

PATCHES: Table = {}
