"""How a run is scored."""

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy

from ..common import Row, accuracy


def best_temperature(logits: Tensor, y: Tensor) -> tuple[float, float]:
    """The temperature with the least NLL, and that NLL."""
    best = minimize_scalar(
        lambda log_t: F.cross_entropy(logits / 10**log_t, y).item(), bounds=(-1.5, 2), options={"xatol": 2e-3}
    )
    return float(10**best.x), float(best.fun)


def scores(logits: Tensor, y: Tensor) -> Row:
    return {
        "accuracy": accuracy(logits, y),
        "balanced": multiclass_accuracy(logits.argmax(1), y, logits.shape[1], "macro").item(),
        "nll": F.cross_entropy(logits, y).item(),
    }


def detection(familiar: Tensor, foreign: Tensor) -> float:
    """The AUROC of a signal that should be higher on foreign inputs."""
    is_foreign = torch.cat([torch.zeros(len(familiar)), torch.ones(len(foreign))])
    return float(roc_auc_score(is_foreign, torch.cat([familiar, foreign]).float().cpu()))
