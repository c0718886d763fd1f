"""Traces DSPy's agents, their tools, and the programs that hold them. Its engine is in `transports/lm15`."""

from ...._patching import Table
from . import batches, errors, runs

PATCHES: Table = {**runs.PATCHES, **batches.PATCHES, **errors.PATCHES}
