"""How a run is scored."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy

from ..common import Row, accuracy

TEMPERATURES = torch.logspace(-1.5, 1.5, 121)
ERROR_RATES = torch.arange(0, 0.61, 0.02)


class Fit(NamedTuple):
    """The post-processing that validates best, and its NLL there."""

    validation: float
    temperature: float
    fitted_error_rate: float


def post_processing(logits: Tensor, y: Tensor, wrong_labels: bool) -> Fit:
    """Fit a temperature. With wrong labels, fit their share too, so that they do not flatten the probabilities."""
    classes = logits.shape[1]
    rates = ERROR_RATES[1 - 1 / classes > ERROR_RATES] if wrong_labels else ERROR_RATES[:1]
    scaled = logits.T / TEMPERATURES[:, None, None]
    log_given = scaled.log_softmax(1)[:, y, torch.arange(len(y))]
    other = (rates / (classes - 1))[:, None, None]
    losses = -torch.logaddexp(log_given + (1 - rates[:, None, None] - other).log(), other.log()).mean(2)
    rate, temperature = divmod(losses.argmin().item(), len(TEMPERATURES))
    return Fit(losses.min().item(), TEMPERATURES[temperature].item(), rates[rate].item())


def scores(logits: Tensor, y: Tensor) -> Row:
    return {
        "accuracy": accuracy(logits, y),
        "balanced": multiclass_accuracy(logits.argmax(1), y, logits.shape[1], "macro").item(),
        "nll": F.cross_entropy(logits, y).item(),
    }


def precision(suspicion: Tensor, wrong: Tensor) -> float:
    """The average precision with which a score ranks the wrong labels first."""
    return float(average_precision_score(wrong, suspicion))
