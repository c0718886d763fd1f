"""Provides the plumbing that knows nothing of model calls: the fault guard, the lock, threads and parsing."""

from .faults import contained, count_dropped, run_contained, swallow, warn_once
from .lock import LOCK
from .targets import Target
from .worker import Completion, start_daemon

__all__ = [
    "LOCK",
    "Completion",
    "Target",
    "contained",
    "count_dropped",
    "run_contained",
    "start_daemon",
    "swallow",
    "warn_once",
]
