"""Everything that spanledger hooks in a process, apart from the model clients. `install.py` has the list."""
