"""Re-exports `argument` for the modules that import it from here."""

from .wrappers import argument

__all__ = ["argument"]
