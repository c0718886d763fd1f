"""The work that we trace while the app runs: turns, model calls and tools, with their spans, totals and budgets.

Start with `operation.py`, the base class of them all. `admission.py` decides whether a call or a tool may go ahead.
"""
