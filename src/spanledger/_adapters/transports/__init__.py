"""Meters model calls in the HTTP and websocket libraries, so that a client above them needs no adapter of its own.

Start at `outgoing.Transport`, which an HTTP library's adapter subclasses.
"""
