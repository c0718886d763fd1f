"""Explains what changed between two periods, for `spanledger report --compare`.

`split.py` has the arithmetic that splits one change into volume, tokens and price. `comparison.py` sums both periods by
each key. With no `--by`, `search.py` ranks the keys, one of which is the tools' results, from `tool_results.py`.
`result.py` words the figures, and `text.py` prints them.
"""
