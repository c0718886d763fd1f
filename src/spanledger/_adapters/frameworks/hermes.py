"""Traces the runs of hermes-agent."""

from ..._patching import Table

PATCHES: Table = {}
