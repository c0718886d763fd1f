"""Prepares text for output."""


def encodable(text: str) -> str:
    """Return the text with `?` for each half of a surrogate pair, which JSON can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 call" or "1,200 calls"."""
    if number == 1:
        return f"{number:,} {noun}"
    return f"{number:,} {noun}s"
