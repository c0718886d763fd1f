"""Decides which turn and which round each model call and tool belongs to.

Every such choice begins in `place.py`. In a framework's agent it asks that agent's `RoundTracker`. Anywhere else,
as in a hand-written loop or a hand-built graph, it infers the tool loop from the ids of tool calls, by `inferred.py`.
"""
