"""Translate a library's objects into facts. Nothing else knows a client library."""
