"""Patches for methods that every subclass overrides. Each class is patched when we first meet an instance of it."""

from ..._patching import Patches

lazy_patches = Patches({})
