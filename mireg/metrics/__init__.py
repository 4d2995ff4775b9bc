"""The information that a bottleneck passes: as torchmetrics metrics, as a report, and for a model without one."""

from .curve import Curve
from .information import JensenShannonInformation, MutualInformation
from .intervals import Bracket, Estimate
from .labels import LabelInformation
from .measure import measure
from .probe import probe
from .report import LayerReport, Report

__all__ = [
    "Bracket",
    "Curve",
    "Estimate",
    "JensenShannonInformation",
    "LabelInformation",
    "LayerReport",
    "MutualInformation",
    "Report",
    "measure",
    "probe",
]
