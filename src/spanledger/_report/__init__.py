"""Reads OTLP JSON lines, and shows what the traces in them spent."""
