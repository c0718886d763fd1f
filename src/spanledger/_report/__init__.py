"""Reads OTLP JSON lines, and shows what the traces in them spent."""

from .receipt import print_receipt

__all__ = ["print_receipt"]
