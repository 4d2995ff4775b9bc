"""Run a model with its noise on."""

from .calibration import calibrate
from .prediction import Prediction, predict
from .sampling import sampling

__all__ = ["Prediction", "calibrate", "predict", "sampling"]
