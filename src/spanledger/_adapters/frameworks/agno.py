"""Traces the runs of agno."""

from ..._patching import Table

PATCHES: Table = {}
