"""Puts wrappers on libraries' functions and the app's own."""

from .patcher import Patches, Table
from .wrappers import Arguments, Keywords, Wrapper, calls, streams

__all__ = ["Arguments", "Keywords", "Patches", "Table", "Wrapper", "calls", "streams"]
