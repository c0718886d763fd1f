"""Checks the setting `services`, which names the hosts to which a turn is carried."""

from . import values


def patterns(value: object) -> tuple[str, ...]:
    """Return the patterns in the setting, or raise a `ValueError` that says what is wrong with one."""
    return values.word_list(value)
