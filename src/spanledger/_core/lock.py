"""The one lock over ledgers, tallies and tables. No network or file I/O happens under it."""

import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    # Held across a fork, so that a child never inherits it from a thread that the child does not have.
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
