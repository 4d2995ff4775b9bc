"""Run a model with its noise on."""

from .prediction import Prediction, predict
from .sampling import sampling

__all__ = ["Prediction", "predict", "sampling"]
