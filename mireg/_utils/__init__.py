"""Plumbing that knows nothing of bottlenecks."""
