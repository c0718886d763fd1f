"""Carries a turn to MCP servers."""

from ..._patching import Patches

PATCHES = Patches({})
