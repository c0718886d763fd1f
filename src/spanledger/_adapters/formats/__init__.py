"""Reads the providers' wire formats: what a request asks for, and what a reply says and bills.

Start at `base.WireFormat`, which each API subclasses. `body.Body` turns a response's bytes into calls of its methods.
"""
