"""Train on labels of which some are wrong, and find those."""

from .errors import LabelErrors, label_errors
from .loss import NoisyLabelLoss

__all__ = ["LabelErrors", "NoisyLabelLoss", "label_errors"]
