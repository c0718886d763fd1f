"""Budget counters that processes share, through Redis or a SQLite file.

`store.SharedStore` holds this process's `copies` of the counters, and talks to a `backend.Backend` from one thread.
The modules named `redis_*` and `sqlite_*` are the two backends.
"""

MEMORY = "memory"
"""The URL that keeps every budget in the process."""
WITHHELD = "withheld"
"""What a child process is handed in place of a secret or a function. A store with this URL is in an outage."""

SQLITE = "sqlite:///"
"""What stands before the path in the URL of a file."""
