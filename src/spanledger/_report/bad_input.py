"""The error for a file or an option that cannot be used."""


class BadInput(Exception):
    """The message names the cause, and may hold untrusted text."""
