"""Upper bounds from streamed moments: the KL to a fitted factorized prior, and to a fitted Gaussian one.

The examples are dealt into folds. Each fold is scored by a prior that is fitted to the others, so a bound holds for
the distribution that the examples come from, and not just for themselves.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.precision import in_float64, no_autocast, widest_float
from .codes import Codes, EstimatorError, Family

FOLDS = 8
#: The widest code whose covariance is kept: 128 MB for each fold.
MAX_WIDTH = 4096
_LEAST_OBSERVATIONS = 30


class Moments(NamedTuple):
    """Mergeable moments of a code, with one entry for each fold on the first axis. All positions share them.

    The rows of `means` are (p, H(p)) for Bernoulli units, and (μ, σ², log σ) for the others, followed by the
    frequencies of zero and of plus for signed ones. `scatter` is that of the first row around its mean, which
    keeps its accuracy at any offset: a vector, or a matrix for the covariance.
    """

    family: Family
    examples: Tensor
    positions: Tensor
    means: Tensor
    scatter: Tensor

    @staticmethod
    def of(codes: Codes, folds: Tensor | None, full: bool) -> "Moments":
        """`folds` gives each example's fold. Without it there is one."""
        if full and (codes.family == Family.BERNOULLI or codes.units > MAX_WIDTH):
            raise EstimatorError(
                f'"covariance" takes Gaussian or log-normal codes of at most {MAX_WIDTH} units. '
                'Use "marginal" or "leave_one_out".'
            )
        dtype = widest_float(codes.fields[0].device)
        columns = [column.flatten(0, 1).to(dtype) for column in _columns(codes)]
        first = columns[0]
        membership = first.new_ones(1, codes.examples)
        if folds is not None:
            membership = (folds.to(first.device) == torch.arange(FOLDS, device=first.device)[:, None]).to(dtype)
        weights = membership[:, :, None].expand(-1, -1, codes.fields[0].shape[1])
        if codes.mask is not None:
            weights = weights * codes.mask
            columns = [column.where(codes.mask.reshape(-1, 1), 0) for column in columns]
        examples = weights.amax(2).sum(1)
        weights = weights.flatten(1)
        positions = weights.sum(1)
        with no_autocast(first):
            means = torch.stack([weights @ column for column in columns], 1) / positions.clamp_min(1)[:, None, None]
            centred = columns[0] - weights.T @ means[:, 0]
            if full:
                by_fold = [centred * weights.T] if folds is None else [centred[fold > 0] for fold in weights]
                scatter = torch.stack([rows.T @ rows for rows in by_fold])
            else:
                scatter = weights @ centred.square_()
        return Moments(codes.family, examples, positions, means, scatter)

    @property
    def full(self) -> bool:
        return self.scatter.ndim == 3

    def merge(self, other: "Moments") -> "Moments":
        positions = self.positions + other.positions
        share = other.positions / positions.clamp_min(1)
        shift = other.means[:, 0] - self.means[:, 0]
        weighted = shift * (self.positions * share)[:, None]
        scatter = self.scatter + other.scatter
        if self.full:
            scatter.baddbmm_(weighted[:, :, None], shift[:, None])
        else:
            scatter.addcmul_(weighted, shift)
        means = self.means.lerp(other.means, share[:, None, None])
        return Moments(self.family, self.examples + other.examples, positions, means, scatter)

    def pooled(self, without: int | None = None) -> "Moments":
        """All the folds, or all but one, as a single fold."""
        kept = (torch.arange(len(self.means), device=self.means.device) != (-1 if without is None else without)).to(
            self.means
        )
        weights = self.positions * kept
        means = torch.tensordot(weights / weights.sum().clamp_min(1), self.means, 1)
        shifts = self.means[:, 0] - means[0]
        between = shifts.T @ (shifts * weights[:, None]) if self.full else weights @ shifts.square()
        scatter = torch.tensordot(kept, self.scatter, 1) + between
        return Moments(self.family, (self.examples @ kept)[None], weights.sum()[None], means[None], scatter[None])

    def in_float64(self) -> "Moments":
        return Moments(self.family, *map(in_float64, self[1:]))

    def fold(self, index: int) -> "Moments":
        return Moments(self.family, *(tensor[index : index + 1] for tensor in self[1:]))

    def diagonal(self) -> "Moments":
        return self._replace(scatter=self.scatter.diagonal(dim1=1, dim2=2)) if self.full else self

    def outcomes(self) -> Tensor:
        """For a single fold, the frequencies of 0 and 1, or of the signs −1, 0 and 1, in each unit."""
        means = self.means[0]
        if self.family == Family.BERNOULLI:
            return torch.stack([1 - means[0], means[0]]).clamp_min(0)
        if self.family == Family.NORMAL:
            return torch.ones_like(means[:1])
        zero, plus = means[3], means[4]
        return torch.stack([(1 - zero - plus).clamp_min(0), zero, plus])

    def magnitudes(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a single fold: how often each unit is not an exact zero, and its mean and variance there."""
        means = self.means[0]
        spread = self.diagonal().scatter[0] / self.positions.clamp_min(1)
        if self.family == Family.NORMAL:
            return torch.ones_like(spread), means[0], spread + means[1]
        zero = means[3]
        live = (1 - zero).clamp_min(0)
        is_used = live > 1e-12
        mean = torch.where(is_used, means[0] / live, 0)
        variance = (spread + means[1] - zero) / live - zero * mean.square()
        return live, mean, variance.where(is_used, 1).clamp_min(torch.finfo(variance.dtype).tiny)

    def per_unit(self) -> Tensor:
        """Each unit's KL to the marginal of these very examples. For Bernoulli units it is eq. 62 of Vera et al."""
        whole = self.diagonal().pooled()
        return whole.divergences(whole.factorized_prior(smoothed=False)) / whole.examples.clamp_min(1)

    def factorized_prior(self, smoothed: bool) -> "FactorizedPrior":
        """`smoothed` adds one imagined example, for what the real ones have not shown."""
        outcomes = self.outcomes()
        imagined = 1 / (self.examples + 1) if smoothed else torch.zeros_like(self.examples)
        outcomes = outcomes.lerp(torch.full_like(outcomes, 1 / len(outcomes)), imagined)
        if self.family == Family.BERNOULLI:
            return FactorizedPrior(outcomes, outcomes[0], outcomes[0])
        live, mean, variance = self.magnitudes()
        if smoothed and self.family == Family.SIGNED:  # A unit that was seldom in use borrows from the others.
            imagined = 1 / (live * self.positions + 1)
            typical_mean = (live * mean).sum() / live.sum().clamp_min(1e-12)
            typical_variance = (live * (variance + (mean - typical_mean).square())).sum() / live.sum().clamp_min(1e-12)
            return FactorizedPrior(
                outcomes, mean.lerp(typical_mean, imagined), variance.lerp(typical_variance + 1e-12, imagined)
            )
        return FactorizedPrior(outcomes, mean, variance.lerp(variance.log().mean().exp(), imagined))

    def divergences(self, prior: "FactorizedPrior") -> Tensor:
        """For a single fold, each unit's KL to a prior, summed over the positions."""
        discrete = -torch.xlogy(self.outcomes(), prior.outcomes).sum(0)
        if self.family == Family.BERNOULLI:
            return (discrete - self.means[0, 1]) * self.positions
        live, mean, variance = self.magnitudes()
        spread = (variance + (mean - prior.mean).square()) / prior.variance
        return (discrete + live * (spread + prior.variance.log() - 1) / 2 - self.means[0, 2]) * self.positions

    def marginal_by_fold(self) -> Tensor:
        """Each fold's nats under the factorized prior of the others."""
        diagonal = self.diagonal()
        return torch.stack(
            [diagonal.fold(at).divergences(prior).sum() for at, prior in enumerate(self.priors_by_fold())]
        )

    def priors_by_fold(self) -> list["FactorizedPrior"]:
        """For each fold, the factorized prior of the others."""
        self._require_two_folds("marginal")
        return [self.diagonal().pooled(without=at).factorized_prior(smoothed=True) for at in range(len(self.means))]

    def covariance_by_fold(self, shrinkage: float) -> Tensor:
        """Each fold's nats under the Gaussian prior of the others, with its correlations scaled by 1 − `shrinkage`."""
        self._require_two_folds("covariance")
        return torch.stack(
            [self.fold(at)._under_a_gaussian(self.pooled(at), shrinkage) for at in range(len(self.means))]
        )

    def _require_two_folds(self, estimator: str) -> None:
        if (self.examples > 0).sum() < 2:
            raise EstimatorError(f'"{estimator}" fits its prior to other examples, and needs more than one. Use "kl".')

    def _under_a_gaussian(self, fitted: "Moments", shrinkage: float) -> Tensor:
        signal = fitted.scatter[0] / fitted.positions
        covariance = (signal * (1 - shrinkage)).diagonal_scatter(signal.diagonal() + fitted.means[0, 1])
        root, failed = torch.linalg.cholesky_ex(covariance)
        if failed:
            return covariance.new_full((), math.inf)
        precision = torch.cholesky_inverse(root)
        shift = self.means[0, 0] - fitted.means[0, 0]
        spread = (shift * (precision * shift).sum(1) + precision.diagonal() * self.means[0, 1]).sum()
        signs = -torch.xlogy(self.outcomes(), fitted.factorized_prior(smoothed=True).outcomes).sum()
        each_position = (spread - len(shift)) / 2 + root.diagonal().log().sum() - self.means[0, 2].sum() + signs
        return (precision * self.scatter[0]).sum() / 2 + each_position * self.positions[0]

    def covariance(self) -> Tensor:
        """½ (log det(Cov μ + diag E σ²) − E Σ log σ²) from a single fold, without the plug-in estimate's bias."""
        means, scatter = self.means[0], self.scatter[0]
        if not scatter.isfinite().all():
            return scatter.sum()
        noise = means[1].sqrt()
        whitened = scatter / (self.positions - 1).clamp_min(1) / noise.outer(noise)
        # The positions of one example are not independent, so only examples count as observations.
        log_det = _log_det(torch.linalg.eigvalsh(whitened).clamp_min(0), self.examples.item() - 1)
        value = 0.5 * log_det + (noise.log() - means[2]).sum() + torch.special.entr(self.outcomes()).sum()
        value = value * (self.positions / self.examples)[0]
        # Filling in exact zeros loosens the bound, sometimes past the factorized one.
        has_zeros = self.family == Family.SIGNED and means[3].any()
        return torch.minimum(value, self.per_unit().sum()) if has_zeros else value


class FactorizedPrior(NamedTuple):
    """For each unit: the probabilities of its discrete outcomes, and the normal distribution of its magnitude."""

    outcomes: Tensor
    mean: Tensor
    variance: Tensor


def _columns(codes: Codes) -> list[Tensor]:
    if codes.family == Family.BERNOULLI:
        (logits,) = codes.fields
        on, off = logits.sigmoid(), (-logits).sigmoid()
        return [on, torch.special.entr(on) + torch.special.entr(off)]
    loc, scale = codes.fields[:2]
    columns = [loc, scale.to(widest_float(scale.device)).square(), scale.log()]
    if codes.family == Family.SIGNED:
        sign = codes.fields[2]
        columns += [sign == 0, sign > 0]
    return columns


def _log_det(eigenvalues: Tensor, observations: float) -> Tensor:
    """Estimate log det(I + C) from the eigenvalues of a sample covariance.

    Random matrix theory gives E log det(I + S/κ) = log det(I + C) − m log κ − m (1 − κ) for m observations, where
    1 − κ is the share of them that the effective dimension uses up. The last term is the next order in 1/m.
    """
    kappa = 1.0
    for _ in range(200):
        previous = kappa
        used = eigenvalues / (kappa + eigenvalues)
        kappa = 1 - used.sum().item() / max(observations, 1)
        if kappa < 0.5 or observations < _LEAST_OBSERVATIONS:
            raise EstimatorError(
                f'{observations + 1:.0f} examples are too few for "covariance" on this code: it would not be an '
                f'upper bound. Give it {2 * len(eigenvalues) + _LEAST_OBSERVATIONS + 1}, or use "marginal".'
            )
        if previous - kappa < 1e-14:
            break
    correction = observations * (math.log(kappa) + 1 - kappa)
    return (eigenvalues / kappa).log1p().sum() + correction + used.square().sum() / (2 * observations)
