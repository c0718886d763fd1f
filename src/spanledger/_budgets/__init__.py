"""Which budgets apply, what they have used, and whether work fits. Nothing here knows of spans or operations."""
