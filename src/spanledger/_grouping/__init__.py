"""Works out which model calls and tools belong to one tool loop."""
