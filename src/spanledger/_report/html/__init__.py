"""Builds the page that `spanledger report --html` writes."""
