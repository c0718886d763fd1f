"""Traces Inspect's evals. Each sample is a turn."""

from ...._patching import Table
from . import calls, refusals, retries, runs

PATCHES: Table = {**runs.PATCHES, **calls.PATCHES, **refusals.PATCHES, **retries.PATCHES}
