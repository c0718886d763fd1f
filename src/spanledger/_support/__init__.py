"""Plumbing that knows nothing of model calls: the fault guard, the lock, threads and parsing."""
