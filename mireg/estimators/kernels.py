"""The log-density of one seeded code for each example, under every example's posterior.

Every family is exponential, so log q(uᵢ|xⱼ) for all pairs is one product of statistics and natural parameters.
Log-densities are up to a constant that is the same for every posterior.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .codes import Codes, Family
from .moments import FactorizedPrior, Moments


class Kernel(NamedTuple):
    """log q(uᵢ|xⱼ) = statistics[i] · natural[j] + offset[j].

    Attributes:
        own: log q(uᵢ|xᵢ), without the rounding of that product.
        reference: log r(uᵢ), for a simple prior r that is fitted to all the examples.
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


def kernel_for(family: Family, values: Tensor, seed: int) -> Kernel:
    """`values` are float64, of shape (examples, fields, units)."""
    generator = torch.Generator("cpu").manual_seed(seed)
    codes = Codes(family, tuple(field.unsqueeze(1) for field in values.unbind(1)))
    prior = Moments.of(codes, None, full=False).factorized_prior(smoothed=family == Family.BERNOULLI)
    builders = {Family.BERNOULLI: _bernoulli, Family.NORMAL: _normal, Family.SIGNED: _signed}
    return builders[family](*values.unbind(1), prior=prior, generator=generator)  # type: ignore[operator]


def _bernoulli(logits: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    probs = logits.sigmoid()
    code = torch.rand(logits.shape, generator=generator, device="cpu").to(logits).lt_(probs)
    offset = F.logsigmoid(-logits).sum(1)
    log_off, log_on = prior.outcomes.log()

    def exact(rows: Tensor, columns: Tensor) -> Tensor:
        return F.logsigmoid((2 * code[rows] - 1) * logits[columns]).sum(1)

    own = (code * logits).sum(1) + offset
    reference = code @ (log_on - log_off) + log_off.sum()
    divergence = (probs * logits).sum(1) + offset - probs @ (log_on - log_off) - log_off.sum()
    return Kernel(code, logits, offset, own, reference, divergence, logits.abs().sum(1), exact)


def _normal(loc: Tensor, scale: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    return _magnitudes(loc, scale, prior.mean, prior.variance, generator)


def _signed(loc: Tensor, scale: Tensor, sign: Tensor, *, prior: FactorizedPrior, generator: torch.Generator) -> Kernel:
    is_live = sign != 0
    # A zero's filling has the same distribution under every posterior with that zero, and under the prior.
    kernel = _magnitudes(loc.where(is_live, prior.mean), scale, prior.mean, prior.variance.where(is_live, 1), generator)
    index = sign.long() + 1
    log_signs = prior.outcomes.gather(0, index).log().sum(1)
    multipliers = torch.randint(2**62, (sign.shape[1],), generator=generator, device="cpu").to(index.device)
    return kernel._replace(
        reference=kernel.reference + log_signs,
        divergence=kernel.divergence - log_signs,
        patterns=(index * multipliers).sum(1),  # A 64-bit hash of the signs.
    )


def _magnitudes(loc: Tensor, scale: Tensor, mean: Tensor, variance: Tensor, generator: torch.Generator) -> Kernel:
    # Centred and in the prior's units, so that the expanded square neither cancels nor overflows.
    unit = scale.log().mean(0).exp()
    loc = (loc - mean).div_(unit)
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
    reference = -0.5 * ((squares / variance).sum(1) + log_variances)
    spread = (loc.square().addcmul_(scale, scale) / variance).sum(1)
    divergence = 0.5 * (spread + log_variances - loc.shape[1]) - log_scales
    statistics = torch.cat([code, squares], 1)
    return Kernel(
        statistics, natural, -0.5 * magnitude - log_scales, own, reference, divergence, magnitude + loc.shape[1], exact
    )


def correlated_normal(loc: Tensor, covariance: Tensor, seed: int) -> Kernel:
    """For normal posteriors with full covariances, of shapes (examples, k) and (examples, k, k)."""
    loc = loc - loc.mean(0)
    # In coordinates where the reference prior is standard.
    whiten = torch.linalg.inv(torch.linalg.cholesky(loc.T @ loc / len(loc) + covariance.mean(0)))
    loc = loc @ whiten.T
    root = torch.linalg.cholesky(whiten @ covariance @ whiten.T)
    precision = torch.cholesky_inverse(root)
    noise = torch.randn(loc.shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu").to(loc)
    code = loc + (root @ noise[:, :, None]).squeeze(2)
    log_dets = root.diagonal(dim1=1, dim2=2).log().sum(1)
    pull = (precision @ loc[:, :, None]).squeeze(2)
    magnitude = (pull * loc).sum(1)

    def exact(rows: Tensor, columns: Tensor) -> Tensor:
        shift = (code[rows] - loc[columns])[:, None]
        return -0.5 * (shift @ precision[columns] @ shift.mT).flatten() - log_dets[columns]

    first, second = torch.triu_indices(loc.shape[1], loc.shape[1], device=loc.device)
    statistics = torch.cat([code, code[:, first] * code[:, second]], 1)
    natural = torch.cat([pull, -precision[:, first, second] / (1 + (first == second))], 1)
    own = -0.5 * noise.square().sum(1) - log_dets
    divergence = 0.5 * (loc.square().sum(1) + root.square().sum((1, 2)) - loc.shape[1]) - log_dets
    largest_terms = precision.abs().sum((1, 2)) * (1 + loc.abs().amax(1)).square()
    return Kernel(
        statistics,
        natural,
        -0.5 * magnitude - log_dets,
        own,
        -0.5 * code.square().sum(1),
        divergence,
        largest_terms,
        exact,
    )
