"""Settings from the file, the environment and arguments."""
