"""Carries a turn to Ray's workers."""

from ..._patching import Patches

PATCHES = Patches({})
