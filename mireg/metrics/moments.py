"""Upper bounds from streamed moments: the KL to the best factorized prior, and to the best Gaussian one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..formulas import entropy
from .posteriors import BERNOULLI, NORMAL, SIGNED, Posteriors, Unservable

#: The widest code whose covariance is kept: 128 MB in float64.
MAX_WIDTH = 4096
_MEANS = {BERNOULLI: 2, NORMAL: 3, SIGNED: 5}


class Moments(NamedTuple):
    """Mergeable moments of a code. All positions share them.

    The rows of `means` are (p, H(p)) for Bernoulli units, and (μ, σ², log σ) for the others, followed by the
    frequencies of zero and of plus for signed ones. `scatter` is that of the first row around its mean, which
    keeps its accuracy at any offset: a vector, or a matrix for the covariance.
    """

    examples: Tensor
    positions: Tensor
    means: Tensor
    scatter: Tensor

    @staticmethod
    def of(posteriors: Posteriors, full: bool) -> "Moments":
        values = posteriors.by_position()
        _, family, units = values.shape
        if full and (family == BERNOULLI or units > MAX_WIDTH):
            raise Unservable(
                f'"covariance" takes Gaussian or log-normal codes of at most {MAX_WIDTH} units. '
                'Use "marginal" or "leave_one_out".'
            )
        if family == BERNOULLI:
            on = values[:, 0].sigmoid()
            columns = [on, entropy(torch.stack([on, (-values[:, 0]).sigmoid()], -1))]
        else:
            columns = [values[:, 0], values[:, 1].square(), values[:, 1].log()]
        if family == SIGNED:
            columns += [(values[:, 2] == 0).double(), (values[:, 2] > 0).double()]
        means = torch.stack([column.mean(0) for column in columns])
        centred = columns[0] - means[0]
        scatter = centred.T @ centred if full else centred.square().sum(0)
        return Moments(means.new_tensor(len(posteriors.values)), means.new_tensor(len(values)), means, scatter)

    def merge(self, other: "Moments") -> "Moments":
        positions = self.positions + other.positions
        share = other.positions / positions
        shift = other.means[0] - self.means[0]
        between = shift.outer(shift) if self.scatter.ndim == 2 else shift.square()
        scatter = between.mul_(self.positions * share).add_(self.scatter).add_(other.scatter)
        return Moments(self.examples + other.examples, positions, self.means.lerp(other.means, share), scatter)

    def pack(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])

    @staticmethod
    def unpack(flat: Tensor, family: int, units: int, full: bool) -> list["Moments"]:
        sizes = [1, 1, _MEANS[family] * units, units * units if full else units]
        rows = (row.split(sizes) for row in flat.view(-1, sum(sizes)))
        return [Moments(n[0], m[0], a.view(-1, units), b.view(-1, units) if full else b) for n, m, a, b in rows]

    def signs(self) -> Tensor:
        """The frequencies of −1, 0 and 1 in each unit."""
        zero, plus = self.means[3:] if len(self.means) == _MEANS[SIGNED] else (0 * self.means[0], 1 + 0 * self.means[0])
        return torch.stack([(1 - zero - plus).clamp_min(0), zero, plus], -1)

    def normal_prior(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of each unit where it is not an exact zero."""
        spread = (self.scatter.diagonal() if self.scatter.ndim == 2 else self.scatter) / self.positions
        zero = self.signs()[:, 1]
        live = (1 - zero).clamp_min(1e-300)
        mean = self.means[0] / live
        variance = (spread + self.means[1] - zero) / live - zero * mean.square()
        return mean, variance.where(zero < 1, 1)

    def per_unit(self) -> Tensor:
        """Each unit's KL to its own marginal. For Bernoulli units this is eq. 62 over the whole stream."""
        if len(self.means) == _MEANS[BERNOULLI]:
            rates = entropy(torch.stack([self.means[0], 1 - self.means[0]], -1)) - self.means[1]
        else:
            signs = self.signs()
            rates = entropy(signs) + 0.5 * (1 - signs[:, 1]) * self.normal_prior()[1].log() - self.means[2]
        return rates * (self.positions / self.examples)

    def marginal(self) -> Tensor:
        return self.per_unit().sum()

    def covariance(self) -> Tensor:
        """½ (log det(Cov μ + diag E σ²) − E Σ log σ²), without the plug-in estimate's downward bias."""
        if not self.scatter.isfinite().all():
            return self.scatter.sum()
        noise = self.means[1].sqrt()
        whitened = self.scatter / (self.positions - 1).clamp_min(1) / noise.outer(noise)
        # The positions of one example are not independent, so only examples count as observations.
        log_det = _log_det(torch.linalg.eigvalsh(whitened).clamp_min(0), self.examples.item() - 1)
        value = 0.5 * log_det + (noise.log() - self.means[2] + entropy(self.signs())).sum()
        value = value * (self.positions / self.examples)
        # Filling in exact zeros loosens the bound, sometimes past the factorized one.
        return torch.minimum(value, self.marginal()) if self.signs()[:, 1].any() else value


def _log_det(eigenvalues: Tensor, observations: float) -> Tensor:
    """Estimate log det(I + C) from the eigenvalues of a sample covariance.

    Random matrix theory gives E log det(I + S/κ) = log det(I + C) − m log κ − m (1 − κ) for m observations, where
    1 − κ is the share of them that the effective dimension uses up. The last term is the next order in 1/m.
    """
    kappa = 1.0
    for _ in range(200):
        used = eigenvalues / (kappa + eigenvalues)
        kappa, previous = 1 - used.sum().item() / max(observations, 1e-9), kappa
        if kappa < 0.5 or observations < 30:
            raise Unservable(
                f'{observations + 1:.0f} examples are too few for "covariance" on this code: it would not be an '
                f'upper bound. Give it {2 * len(eigenvalues) + 31}, or use "marginal".'
            )
        if previous - kappa < 1e-14:
            break
    correction = observations * (math.log(kappa) + 1 - kappa)
    return (eigenvalues / kappa).log1p().sum() + correction + used.square().sum() / (2 * observations)
