"""Holds the one default that the pytest plugin changes in its own process.

It has a module to itself, so that the plugin can change it without loading the rest of the package.
"""

is_isolated = False
"""Whether this process keeps budgets in memory unless a store is named, and hands nothing on to its children."""
