"""Puts wrappers on libraries' functions and the app's own."""
