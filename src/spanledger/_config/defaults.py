"""The default that the pytest plugin changes in its own process. It is apart, so that the plugin loads no more."""

is_isolated = False
"""Whether this process keeps budgets in memory unless a store is named, and hands nothing on to its children."""
