"""How well labels can be read off sampled codes by a linear decoder that has not seen them."""

import torch
import torch.nn.functional as F
from torch import Tensor

_FOLDS = 4
_TEMPERATURES = torch.logspace(-0.5, 3, 29, device="cpu").tolist()
_SMOOTHING = 0.01  # The share of each prediction that is the class frequencies. It bounds the loss of a sure mistake.


def cross_fitted_loss(codes: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The mean cross-entropy of linear discriminant analysis. The rows must be in a random order."""
    folds = torch.arange(len(codes), device=codes.device) % _FOLDS
    codes = (codes - codes.mean(0)) / codes.std(0).clamp_min(1e-12)
    losses = codes.new_empty(len(_TEMPERATURES), len(codes))
    for fold in range(_FOLDS):
        scored = folds == fold
        scores, frequencies = _scores(codes[~scored], F.one_hot(labels[~scored], classes).to(codes), codes[scored])
        for at, temperature in enumerate(_TEMPERATURES):
            probs = (scores / temperature + frequencies.log()).softmax(1).lerp(frequencies, _SMOOTHING)
            losses[at, scored] = -probs.gather(1, labels[scored, None]).squeeze(1).log()
    # Each fold takes the temperature that is best on the others.
    by_fold = torch.stack([losses[:, folds == fold].sum(1) for fold in range(_FOLDS)])
    best = (by_fold.sum(0) - by_fold).argmin(1, keepdim=True)
    return by_fold.gather(1, best).sum() / len(codes)


def _scores(codes: Tensor, one_hot: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    examples, units = codes.shape
    counts = one_hot.sum(0)
    means = one_hot.T @ codes / counts.clamp_min(1)[:, None]
    within = codes - one_hot @ means
    covariance = within.T @ within / examples
    covariance.diagonal().add_(units / examples * covariance.diagonal().mean() + 1e-6)
    weights = torch.linalg.solve(covariance, means.T)
    return scored @ weights - (means.T * weights).sum(0) / 2, (counts + 1) / (counts + 1).sum()
