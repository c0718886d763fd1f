"""Carries a turn to Celery's workers."""

from ..._patching import Patches

PATCHES = Patches({})
