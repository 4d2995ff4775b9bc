"""What the benchmarks share: flags, stored results, tables, data and the training loop."""

from .flags import parse, parser
from .results import Results, Row
from .tables import publish, table
from .training import accuracy, autocast, logits_for, train

__all__ = ["Results", "Row", "accuracy", "autocast", "logits_for", "parse", "parser", "publish", "table", "train"]
