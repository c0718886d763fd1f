"""Traces Microsoft's Agent Framework."""

from ...._patching import Table
from . import runs, streams

PATCHES: Table = {**runs.PATCHES, **streams.PATCHES}
