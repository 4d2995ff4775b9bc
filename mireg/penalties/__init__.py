"""The loss, and the rules that set its β."""

from .penalty import InformationPenalty
from .relative import AutoBeta
from .schedules import TargetRate, Warmup

__all__ = ["AutoBeta", "InformationPenalty", "TargetRate", "Warmup"]
