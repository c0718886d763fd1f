"""The pytest plugin, which fails a test that spends more than its baseline."""
