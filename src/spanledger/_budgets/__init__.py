"""Decides which budgets apply to some work, what they have used, and whether the work fits.

Nothing here knows of spans or operations. These modules are the ones to read first, in this order:

- `resolve` finds the budgets that apply to some work, and the key that each is counted under.
- `reservation` asks those budgets for room before the work begins, and settles with them when it ends.
- `rules` has the arithmetic that grants or denies the room, and says how to add a limit.
- `store` has the protocol of the stores that keep the counters, and says how to add a store.
"""
