"""The exit codes of the `spanledger` command, which scripts rely on."""

STORE_UNAVAILABLE = 1
"""`spanledger budgets` could not reach the store."""

BILL_DIFFERS = 1
"""`spanledger reconcile` found that the traces differ from the provider's figures."""

BROKEN_PIPE = 1
"""The program that was reading the command's output has closed it."""

BAD_INPUT = 2
"""An option, a setting or an input file is not valid."""

UNFINISHED = 3
"""The app exited with 0, but `--total` refused a call, or `--fail-incomplete` found an incomplete or failed turn."""

# Shells use the same codes for these cases.
NOT_EXECUTABLE = 126
NOT_FOUND = 127
INTERRUPTED = 130
