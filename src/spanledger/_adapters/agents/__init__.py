"""Makes a turn of each call of a function that an `[[agent]]` table of the settings names.

`rows.py` waits for each row's module or script, and `finding.py` finds the functions behind the row's name there.
`runs.py` traces those. `notices.py` warns of a row that no process has found.
"""

from .rows import apply, remove

__all__ = ["apply", "remove"]
