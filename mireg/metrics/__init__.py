"""Metrics for the information that a bottleneck passes."""

from .information import JensenShannonInformation, MutualInformation
from .labels import LabelInformation
from .report import Estimate, LayerReport, Report, measure

__all__ = [
    "Estimate",
    "JensenShannonInformation",
    "LabelInformation",
    "LayerReport",
    "MutualInformation",
    "Report",
    "measure",
]
