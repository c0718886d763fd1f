"""Tells a stream that the app is reading from one that it has left, at no cost to the reader but setting a flag."""


class ReadWatch:
    """Whoever reads the stream sets the two flags, and whoever wants to know asks `unread_for` from time to time."""

    in_read = False  # whether a read has begun and has not returned
    was_read = True  # since `unread_for` was last asked
    _read_at = 0.0

    def is_in_read(self) -> bool:
        return self.in_read

    def unread_for(self, now: float) -> float:
        """Return for how many seconds, at least, nobody has read the stream."""
        if self.was_read or self.is_in_read():
            self.was_read = False
            self._read_at = now
        return now - self._read_at
