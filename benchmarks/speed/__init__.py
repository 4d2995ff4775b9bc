"""Time and memory beside what a user would otherwise write or install."""
