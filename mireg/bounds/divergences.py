"""The mutual, lautum and Jensen-Shannon information of simple joint distributions."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils.precision import as_float64


class Informations(NamedTuple):
    """Three divergences between a joint distribution and the product of its marginals.

    Examples:
        >>> bounds.discrete_information([[1, 1], [1, 1]])
        Informations(mutual=0.0, lautum=0.0, jensen_shannon=0.0)
    """

    mutual: float
    lautum: float
    jensen_shannon: float


def as_values(name: str, values: Any) -> Tensor:
    """Non-negative numbers as a float64 tensor with at least one axis."""
    tensor = torch.atleast_1d(as_float64(values))
    if not tensor.numel() or not (tensor >= 0).all():
        raise ValueError(f"{name} needs at least one value, and none that is negative or NaN.")
    return tensor


def kl(p: Tensor, q: Tensor) -> float:
    return max((torch.xlogy(p, p) - torch.xlogy(p, q)).sum().item(), 0.0)


def jensen_shannon(p: Tensor, q: Tensor) -> float:
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def discrete_information(joint: Any) -> Informations:
    """The informations of a matrix of joint probabilities or counts.

    Examples:
        >>> round(bounds.discrete_information([[1, 0], [0, 1]]).mutual, 3)
        0.693
    """
    joint, product = _with_its_product(joint)
    return Informations(kl(joint, product), kl(product, joint), jensen_shannon(joint, product))


def total_variation(joint: Any) -> float:
    """Σ |p(w, z) − p(w) p(z)| for a matrix of joint probabilities or counts. It lies between 0 and 2.

    This is the total variation in eqs. 29 and 30 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Examples:
        >>> bounds.total_variation([[1, 0], [0, 1]])
        1.0
    """
    joint, product = _with_its_product(joint)
    return (joint - product).abs().sum().item()


def _with_its_product(joint: Any) -> tuple[Tensor, Tensor]:
    joint = as_values("joint", joint)
    if joint.ndim != 2 or not 0 < joint.sum() < math.inf:
        raise ValueError(f"joint must be a matrix with a finite, positive sum, got shape {tuple(joint.shape)}.")
    joint = joint / joint.sum()
    return joint, joint.sum(1).outer(joint.sum(0))


def normal_information(correlation: float) -> Informations:
    """The informations of a bivariate normal. The Jensen-Shannon one is by quadrature.

    Examples:
        >>> round(bounds.normal_information(0.9).jensen_shannon, 4)
        0.2146
    """
    if not abs(correlation) <= 1:
        raise ValueError(f"A correlation lies in [-1, 1], got {correlation}.")
    if abs(correlation) == 1:
        return Informations(math.inf, math.inf, math.log(2))
    mutual = -0.5 * math.log1p(-(correlation**2))
    # Along the joint's principal axes, in its own standard deviations, the integrand is smooth for any correlation.
    grid = torch.linspace(-9, 9, 451, dtype=torch.float64, device="cpu")
    weights = (-grid.square() / 2).softmax(0)
    log_ratio = mutual + correlation / 2 * (grid.square()[:, None] - grid.square())
    integrand = F.softplus(-log_ratio, threshold=50) + F.softplus(log_ratio, threshold=50) * (-log_ratio).exp()
    shared = (weights @ integrand @ weights).item() / 2
    return Informations(mutual, correlation**2 / (1 - correlation**2) - mutual, max(math.log(2) - shared, 0.0))
