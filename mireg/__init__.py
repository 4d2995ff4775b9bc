"""Turn a PyTorch classifier into a variational classifier, and measure its mutual information."""

from . import bounds, plot
from .attaching import attach, detach
from .layers import BernoulliRBMBottleneck, GaussianBottleneck, LogNormalBottleneck, StochasticBottleneck
from .metrics import JensenShannonInformation, LabelInformation, MutualInformation, Report, measure
from .penalty import InformationPenalty
from .prediction import Prediction, predict, sampling
from .rates import rate
from .saving import load
from .schedules import AutoBeta, TargetRate, Warmup
from .tracking import bottlenecks, track

__all__ = [
    "AutoBeta",
    "BernoulliRBMBottleneck",
    "GaussianBottleneck",
    "InformationPenalty",
    "JensenShannonInformation",
    "LabelInformation",
    "LogNormalBottleneck",
    "MutualInformation",
    "Prediction",
    "Report",
    "StochasticBottleneck",
    "TargetRate",
    "Warmup",
    "attach",
    "bottlenecks",
    "bounds",
    "detach",
    "load",
    "measure",
    "plot",
    "predict",
    "rate",
    "sampling",
    "track",
]
