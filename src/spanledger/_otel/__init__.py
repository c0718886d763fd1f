"""Turns the core's facts into spans, metrics and events."""
