"""Decides which turn and which round each model call and tool belongs to.

`place.py` makes every such choice. In a framework's run it asks that run's `RoundTracker`. Anywhere else it infers the
app's own tool loop from the ids of tool calls, through `inferred.py`.
"""
