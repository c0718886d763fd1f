"""Reads the settings from the file, the environment and the arguments of `instrument()`."""
