"""Budget counters that processes share, through Redis or a SQLite file."""

MEMORY = "memory"
"""The URL that keeps every budget in the process."""
WITHHELD = "withheld"
"""What a child process is handed in place of a URL that holds a password. To the child, that store is out."""

SQLITE = "sqlite:///"
"""What stands before the path in the URL of a file."""
