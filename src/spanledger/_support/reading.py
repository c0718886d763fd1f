"""Finds out whether the app is still reading a stream or has left it."""


class ReadWatch:
    """A record of when a stream was last read.

    The code that reads the stream only sets the two flags, as a method call would slow down every chunk. The code that
    wants to know calls `unread_for` from time to time.
    """

    in_read = False  # whether a read has begun and has not returned
    was_read = True  # whether there has been a read since `unread_for` was last called
    _read_at = 0.0

    def is_in_read(self) -> bool:
        """Return whether a read is in progress. A subclass may have another way to tell than the flag."""
        return self.in_read

    def unread_for(self, now: float) -> float:
        """Return for how many seconds, at least, nobody has read the stream."""
        if self.was_read or self.is_in_read():
            self.was_read = False
            self._read_at = now
        return now - self._read_at
