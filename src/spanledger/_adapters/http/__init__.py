"""Holds what the clients and the transports share: which routes are model calls, and how a response is followed."""
