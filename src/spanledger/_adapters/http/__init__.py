"""Follows an HTTP response while the app reads it."""
