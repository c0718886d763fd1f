"""Traces the runs of dspy."""

from ..._patching import Table

PATCHES: Table = {}
