"""The modules that are compiled: capturing them, their arguments and results, and their graphs."""
