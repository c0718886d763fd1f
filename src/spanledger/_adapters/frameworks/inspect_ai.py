"""Traces the runs of inspect-ai."""

from ..._patching import Table

PATCHES: Table = {}
