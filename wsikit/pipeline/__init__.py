"""The commands that take slides to results, and where their tasks run."""
