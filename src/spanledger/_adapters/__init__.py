"""Translates the objects of client libraries and frameworks into facts. No other package knows those libraries."""
