"""Channels whose information is known without mireg: by a formula, or by enumeration."""

import math

import torch
from scipy import optimize
from torch.distributions import Bernoulli, Normal

import mireg


def correlated(units, nats, size):
    """Posteriors of normal inputs with a decaying spectrum in a random basis, under the noise that passes `nats`."""
    variances = 1 / torch.arange(1, units + 1, dtype=torch.float64) ** 2
    std = math.exp(optimize.brentq(lambda s: (variances * math.exp(-2 * s)).log1p().sum() / 2 - nats, -40, 20))
    basis = torch.linalg.qr(torch.randn(units, units, dtype=torch.float64)).Q
    return Normal(torch.randn(size, units, dtype=torch.float64) * variances.sqrt() @ basis, std)


def coins(size):
    """Forty equally likely inputs to eight binary units: their information, and the posteriors of a sample."""
    inputs = Bernoulli(logits=2 * torch.randn(40, 8, dtype=torch.float64))
    codes = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 8)
    q = inputs.log_prob(codes[:, None]).sum(-1).exp()
    information = torch.special.entr(q.mean(1)).sum() - torch.special.entr(q).sum(0).mean()
    return information.item(), Bernoulli(logits=inputs.logits[torch.randint(40, (size,))])


class FixedNoise(mireg.StochasticBottleneck):
    def __init__(self, in_features, std, dim=-1):
        super().__init__(in_features, dim=dim)
        self.std = std

    def posterior(self, x):
        return Normal(x, self.std)

    def prior(self):
        return Normal(0.0, 3.0)
