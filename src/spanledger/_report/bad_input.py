"""Defines the error for a file or an option that cannot be used."""


class BadInput(Exception):
    """A file or an option that cannot be used. The message names the cause, and may hold untrusted text."""
