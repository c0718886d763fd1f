"""Turns the facts of `_core` into OpenTelemetry spans, metrics and events."""
