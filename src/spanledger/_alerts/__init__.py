"""Tells people of a budget's alerts: in the log, at a webhook and through the app's own function.

The budgets have already agreed on which process raises each alert. That process calls `dispatch.announce`, which logs
the alert and leaves it in an `Outbox` for each receiver. The outbox's thread then hands it to the `webhook`, to the
`callback`, or to a `relay` if only a parent process has that receiver.
"""
