"""Carries a turn to Spark's workers."""

from ..._patching import Patches

PATCHES = Patches({})
