"""Turn a PyTorch classifier into a variational classifier, and measure its mutual information."""

from . import bounds, plot
from .attaching import attach, bottlenecks, detach, load, track
from .inference import Prediction, calibrate, predict, sampling
from .layers import BernoulliRBMBottleneck, GaussianBottleneck, LogNormalBottleneck, StochasticBottleneck
from .metrics import Curve, JensenShannonInformation, LabelInformation, MutualInformation, Report, measure, probe
from .noisy_labels import LabelErrors, NoisyLabelLoss, label_errors
from .penalties import AutoBeta, InformationPenalty, TargetRate, Warmup
from .rates.rate import rate

__all__ = [
    "AutoBeta",
    "BernoulliRBMBottleneck",
    "Curve",
    "GaussianBottleneck",
    "InformationPenalty",
    "JensenShannonInformation",
    "LabelErrors",
    "LabelInformation",
    "LogNormalBottleneck",
    "MutualInformation",
    "NoisyLabelLoss",
    "Prediction",
    "Report",
    "StochasticBottleneck",
    "TargetRate",
    "Warmup",
    "attach",
    "bottlenecks",
    "bounds",
    "calibrate",
    "detach",
    "label_errors",
    "load",
    "measure",
    "plot",
    "predict",
    "probe",
    "rate",
    "sampling",
    "track",
]
