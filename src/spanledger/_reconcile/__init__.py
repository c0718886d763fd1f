"""Holds traces against what a provider says that it billed."""
