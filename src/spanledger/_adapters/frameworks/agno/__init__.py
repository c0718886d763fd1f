"""Traces Agno's agents, teams and workflows, with their tools and their limits."""

from ...._patching import Table
from . import loops, models, runs, tools

PATCHES: Table = {**runs.PATCHES, **models.PATCHES, **tools.PATCHES, **loops.PATCHES}
