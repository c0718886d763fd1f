"""The page that `spanledger report --html` writes."""
