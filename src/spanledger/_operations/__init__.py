"""What happens while the app runs: operations, their context, budgets and clean-up."""
