"""Holds the patches for methods that every subclass overrides. A class is patched when we first meet an instance."""

from ..._patching import Patches

lazy_patches = Patches({})
