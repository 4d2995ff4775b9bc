"""The log-density of one seeded code for each example, under every example's posterior.

Every family is exponential, so log q(uᵢ|xⱼ) for all pairs is one product of statistics and natural parameters.
Log-densities are up to a constant that is the same for every posterior.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

from .codes import Codes, EstimatorError, Family
from .moments import FOLDS, FactorizedPrior, Moments


class Kernel(NamedTuple):
    """log q(uᵢ|xⱼ) = statistics[i] · natural[j] + offset[j].

    Attributes:
        own: log q(uᵢ|xᵢ), without the rounding of that product.
        reference: log r(uᵢ), for a simple prior r that is fitted to the folds without example i.
        divergence: KL(q(·|xᵢ) ‖ r), which is the expectation of `own − reference`.
        magnitude: For each posterior, the size of the terms that cancel in the product near its mode.
        exact: The log-densities of pairs (i, j), worked out one by one.
        patterns: If given, a code has density only under the posteriors with its own pattern.
    """

    statistics: Tensor
    natural: Tensor
    offset: Tensor
    own: Tensor
    reference: Tensor
    divergence: Tensor
    magnitude: Tensor
    exact: Callable[[Tensor, Tensor], Tensor]
    patterns: Tensor | None = None


def folds_of(examples: int, groups: Tensor | None, device: torch.device) -> Tensor:
    """Examples of one group share a fold."""
    numbers = torch.arange(examples, device=device) if groups is None else groups.unique(return_inverse=True)[1]
    if not numbers.any():
        raise EstimatorError('Pairwise estimators need at least two examples that are independent. Use "kl".')
    return numbers.to(device) % FOLDS


def kernel_for(family: Family, values: Tensor, seed: int, groups: Tensor | None = None) -> Kernel:
    """`values` are float64, of shape (examples, fields, units)."""
    generator = torch.Generator("cpu").manual_seed(seed)
    codes = Codes(family, tuple(field.unsqueeze(1) for field in values.unbind(1)))
    folds = folds_of(len(values), groups, values.device)
    priors = Moments.of(codes, folds, full=False).priors_by_fold()
    prior = FactorizedPrior(*(torch.stack(each)[folds] for each in zip(*priors, strict=True)))  # For each example.
    builders = {Family.BERNOULLI: _bernoulli, Family.NORMAL: _normal, Family.SIGNED: _signed}
    return builders[family](*values.unbind(1), prior=prior, generator=generator)  # type: ignore[operator]


def _bernoulli(logits: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    probs = logits.sigmoid()
    code = torch.rand(logits.shape, generator=generator, device="cpu").to(logits).lt_(probs)
    offset = F.logsigmoid(-logits).sum(1)
    log_off, log_on = prior.outcomes.log().unbind(1)

    def exact(rows: Tensor, columns: Tensor) -> Tensor:
        return F.logsigmoid((2 * code[rows] - 1) * logits[columns]).sum(1)

    own = (code * logits).sum(1) + offset
    reference = log_off.lerp(log_on, code).sum(1)
    divergence = (probs * logits).sum(1) + offset - log_off.lerp(log_on, probs).sum(1)
    return Kernel(code, logits, offset, own, reference, divergence, logits.abs().sum(1), exact)


def _normal(loc: Tensor, scale: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    return _magnitudes(loc, scale, prior.mean, prior.variance, generator)


def _signed(loc: Tensor, scale: Tensor, sign: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    is_live = sign != 0
    # A zero's filling has the same distribution under every posterior with that zero, and under the prior.
    filling = prior.mean[0]
    mean, variance = prior.mean.where(is_live, filling), prior.variance.where(is_live, 1)
    kernel = _magnitudes(loc.where(is_live, filling), scale, mean, variance, generator)
    index = sign.long() + 1
    log_signs = prior.outcomes.gather(1, index[:, None]).log().sum((1, 2))
    multipliers = torch.randint(2**62, (sign.shape[1],), generator=generator, device="cpu").to(index.device)
    return kernel._replace(
        reference=kernel.reference + log_signs,
        divergence=kernel.divergence - log_signs,
        patterns=(index * multipliers).sum(1),  # A 64-bit hash of the signs.
    )


def _magnitudes(loc: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Kernel:
    # Centred and in the prior's units, so that the expanded square neither cancels nor overflows.
    unit = scale.log().mean(0).exp()
    centre = loc.mean(0)
    loc = (loc - centre).div_(unit)
    mean = (mean - centre).div_(unit)
    scale = scale / unit
    variance = variance / unit.square()
    noise = torch.randn(loc.shape, generator=generator, device="cpu").to(loc)
    code = torch.addcmul(loc, scale, noise)
    log_scales = scale.log().sum(1)
    precision = scale.square().reciprocal_()
    natural = torch.cat([loc * precision, precision * -0.5], 1)
    magnitude = (loc.square() * precision).sum(1)
    log_variances = variance.log().sum(-1)

    def exact(rows: Tensor, columns: Tensor) -> Tensor:
        return -0.5 * ((code[rows] - loc[columns]) / scale[columns]).square().sum(1) - log_scales[columns]

    squares = code.square()
    own = -0.5 * noise.square_().sum(1) - log_scales
    reference = -0.5 * (((code - mean).square_() / variance).sum(1) + log_variances)
    spread = ((loc - mean).square_().addcmul_(scale, scale) / variance).sum(1)
    divergence = 0.5 * (spread + log_variances - loc.shape[1]) - log_scales
    statistics = torch.cat([code, squares], 1)
    return Kernel(
        statistics, natural, -0.5 * magnitude - log_scales, own, reference, divergence, magnitude + loc.shape[1], exact
    )


def correlated_normal(
    loc: Tensor, covariance: Tensor, seed: int, groups: Tensor | None = None, code: Tensor | None = None
) -> Kernel:
    """For normal posteriors with full covariances, of shapes (examples, k) and (examples, k, k).

    A given `code` was drawn from something else, which those posteriors only approximate.
    """
    centre = loc.mean(0)
    whiten = torch.linalg.inv(torch.linalg.cholesky(_covariance(loc, covariance)))  # So that nothing cancels.
    loc = (loc - centre) @ whiten.T
    covariance = whiten @ covariance @ whiten.T
    root = torch.linalg.cholesky(covariance)
    precision = torch.cholesky_inverse(root)
    is_own = code is None
    if code is None:
        noise = torch.randn(loc.shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu").to(loc)
        code = loc + (root @ noise[:, :, None]).squeeze(2)
    else:
        code = (code - centre) @ whiten.T
    log_dets = root.diagonal(dim1=1, dim2=2).log().sum(1)
    pull = (precision @ loc[:, :, None]).squeeze(2)
    magnitude = (pull * loc).sum(1)

    def exact(rows: Tensor, columns: Tensor) -> Tensor:
        assert code is not None
        shift = (code[rows] - loc[columns])[:, None]
        return -0.5 * (shift @ precision[columns] @ shift.mT).flatten() - log_dets[columns]

    first, second = torch.triu_indices(loc.shape[1], loc.shape[1], device=loc.device)
    statistics = torch.cat([code, code[:, first] * code[:, second]], 1)
    natural = torch.cat([pull, -precision[:, first, second] / (1 + (first == second))], 1)
    everyone = torch.arange(len(loc), device=loc.device)
    own = exact(everyone, everyone)
    reference, divergence = torch.empty_like(own), torch.empty_like(own)
    folds = folds_of(len(loc), groups, loc.device)
    for scored in (folds == fold for fold in folds.unique()):
        prior = MultivariateNormal(loc[~scored].mean(0), _covariance(loc[~scored], covariance[~scored]))
        reference[scored] = prior.log_prob(code[scored]) + loc.shape[1] * math.log(2 * math.pi) / 2
        divergence[scored] = kl_divergence(MultivariateNormal(loc[scored], scale_tril=root[scored]), prior)
    largest_terms = precision.abs().sum((1, 2)) * (1 + loc.abs().amax(1)).square()
    offset = -0.5 * magnitude - log_dets
    return Kernel(
        statistics, natural, offset, own, reference, divergence if is_own else own - reference, largest_terms, exact
    )


def _covariance(loc: Tensor, covariance: Tensor) -> Tensor:
    """Of a mixture."""
    shifts = loc - loc.mean(0)
    whole = shifts.T @ shifts / len(loc) + covariance.mean(0)
    return (whole + whole.T) / 2
