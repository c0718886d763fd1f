"""Traces the runs of haystack-ai."""

from ..._patching import Table

PATCHES: Table = {}
