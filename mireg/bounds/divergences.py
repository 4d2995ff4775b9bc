"""The mutual, lautum and Jensen-Shannon information of simple joint distributions."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Informations(NamedTuple):
    """Three divergences between a joint distribution and the product of its marginals."""

    mutual: float
    lautum: float
    jensen_shannon: float


def as_values(name: str, values: Any) -> Tensor:
    """Non-negative numbers as a float64 tensor with at least one axis."""
    tensor = torch.atleast_1d(torch.as_tensor(values, dtype=torch.float64)).detach().cpu()
    if not tensor.numel() or not (tensor >= 0).all():
        raise ValueError(f"{name} needs at least one value, and none that is negative or NaN.")
    return tensor


def kl(p: Tensor, q: Tensor) -> float:
    return max((torch.xlogy(p, p) - torch.xlogy(p, q)).sum().item(), 0.0)


def jensen_shannon(p: Tensor, q: Tensor) -> float:
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def discrete_information(joint: Any) -> Informations:
    """The informations of a matrix of joint probabilities or counts."""
    joint = as_values("joint", joint)
    if joint.ndim != 2 or not 0 < joint.sum() < math.inf:
        raise ValueError(f"joint must be a matrix with a finite, positive sum, got shape {tuple(joint.shape)}.")
    joint = joint / joint.sum()
    product = joint.sum(1).outer(joint.sum(0))
    return Informations(kl(joint, product), kl(product, joint), jensen_shannon(joint, product))


def normal_information(correlation: float) -> Informations:
    """The informations of a bivariate normal. The Jensen-Shannon one is by quadrature."""
    if not abs(correlation) <= 1:
        raise ValueError(f"A correlation lies in [-1, 1], got {correlation}.")
    if abs(correlation) == 1:
        return Informations(math.inf, math.inf, math.log(2))
    mutual = -0.5 * math.log1p(-(correlation**2))
    # Along the joint's principal axes, in its own standard deviations, the integrand is smooth for any correlation.
    grid = torch.linspace(-9, 9, 451, dtype=torch.float64)
    weights = (-grid.square() / 2).softmax(0)
    log_ratio = mutual + correlation / 2 * (grid.square()[:, None] - grid.square())
    integrand = F.softplus(-log_ratio, threshold=50) + F.softplus(log_ratio, threshold=50) * (-log_ratio).exp()
    shared = (weights @ integrand @ weights).item() / 2
    return Informations(mutual, correlation**2 / (1 - correlation**2) - mutual, max(math.log(2) - shared, 0.0))
