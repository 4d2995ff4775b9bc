"""Channels whose information is known, by a formula, by quadrature or by enumeration. None of this uses mireg."""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch
from scipy import integrate, optimize, stats
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, LogNormal, Normal


class Channel(NamedTuple):
    information: float
    #: Draws inputs, and gives them with the posterior of their codes.
    draw: Callable[[int], tuple[Tensor, Distribution]]


def linear_gaussian(dimensions: int, nats: float, log_normal: bool = False) -> Channel:
    """U = X + noise, where X is normal with correlation 0.8^|i − j| and the noise is set to pass `nats`."""
    index = torch.arange(dimensions, dtype=torch.float64)
    covariance = 0.8 ** (index[:, None] - index).abs()
    spectrum, root = torch.linalg.eigvalsh(covariance), torch.linalg.cholesky(covariance)
    log_std = optimize.brentq(lambda s: 0.5 * (spectrum * math.exp(-2 * s)).log1p().sum().item() - nats, -40, 20)

    def draw(size: int) -> tuple[Tensor, Distribution]:
        x = torch.randn(size, dimensions, dtype=torch.float64) @ root.T
        return x, (LogNormal if log_normal else Normal)(x, math.exp(log_std))

    return Channel(nats, draw)


def gaussian_mixture(dimensions: int, distance: float) -> Channel:
    """Each unit is one of −distance, 0 and distance, plus unit noise."""
    centres = [-distance, 0.0, distance]

    def integrand(u: float) -> float:
        density = stats.norm.pdf(u, centres).mean()
        return -density * math.log(density)

    unit = integrate.quad(integrand, -distance - 9, distance + 9, limit=200)[0] - stats.norm.entropy()

    def draw(size: int) -> tuple[Tensor, Distribution]:
        x = distance * torch.randint(-1, 2, (size, dimensions)).double()
        return x, Normal(x, 1.0)

    return Channel(dimensions * unit, draw)


def bernoulli(units: int, inputs: int, sharpness: float) -> Channel:
    """Equally likely inputs, each with its own logits, which lie in a space of three dimensions."""
    generator = torch.Generator().manual_seed(0)
    points, weights = (torch.randn(shape, generator=generator).double() for shape in [(inputs, 3), (3, units)])
    logits = sharpness * points @ weights
    codes = torch.tensor(list(product([0.0, 1.0], repeat=units))).double()
    log_q = Bernoulli(logits=logits).log_prob(codes[:, None]).sum(-1)
    information = (log_q.exp() * (log_q - log_q.exp().mean(1, keepdim=True).log())).sum() / inputs

    def draw(size: int) -> tuple[Tensor, Distribution]:
        rows = torch.randint(inputs, (size,))
        return points[rows], Bernoulli(logits=logits[rows])

    return Channel(information.item(), draw)


CHANNELS: dict[str, Callable[[], Channel]] = {
    **{
        f"Gaussian, {d} units, {nats:g} nats": lambda d=d, nats=nats: linear_gaussian(d, nats)
        for d, nats in [(2, 0.1), (2, 5), (16, 1), (16, 50), (128, 5), (512, 0.1), (512, 10), (512, 50)]
    },
    "mixture, 4 units": lambda: gaussian_mixture(4, 4.0),
    "Bernoulli, 10 units": lambda: bernoulli(10, 50, 1.5),
    "log-normal, 8 units": lambda: linear_gaussian(8, 3.0, log_normal=True),
}
