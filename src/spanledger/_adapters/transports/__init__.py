"""Meters model calls where their bytes pass, so that the library above needs no adapter of its own."""
