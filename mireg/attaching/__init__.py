"""Put bottlenecks into a model and take them out again, in place and without renaming a key."""

from .attach import attach
from .checkpoint import load
from .detach import detach
from .tracking import bottlenecks, track

__all__ = ["attach", "bottlenecks", "detach", "load", "track"]
