"""Where budgets that outlast a turn keep their tallies."""
