"""Finds the subclasses of a library's or an app's class."""


def subclasses_of(base: type) -> list[type]:
    """Return all the classes that inherit from a class, at any depth."""
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:  # The list grows as it is read, so the loop reaches every descendant.
        subclasses += type.__subclasses__(subclass)
    return subclasses
