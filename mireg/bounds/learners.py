"""Bounds on a learner's expected generalization gap, from Aminian, Toni and Rodrigues.

Their information is between the learned hypothesis W and one training example Zᵢ. A bottleneck's I(X;U) is another
quantity, and gives no valid bound here.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._utils import checks
from .._utils.precision import as_float64
from .divergences import as_values, jensen_shannon, kl

Cumulant = Callable[[float], float]


def inverse_legendre_dual(divergence: float, psi: Cumulant, limit: float = math.inf) -> float:
    """The infimum of (divergence + ψ(λ)) / λ over 0 < λ < limit, for a convex ψ with ψ(0) = ψ′(0) = 0.

    Examples:
        >>> round(bounds.inverse_legendre_dual(2.0, lambda s: s**2 / 2), 6)
        2.0
    """
    if not (divergence >= 0 and limit > 0):
        raise ValueError(f"The divergence must not be negative and the limit must be positive: {divergence}, {limit}.")
    if divergence in (0, math.inf):
        return divergence

    def objective(log_lambda: float) -> float:
        try:
            value = (divergence + float(psi(math.exp(log_lambda)))) / math.exp(log_lambda)
        except OverflowError:
            return math.inf
        return math.inf if math.isnan(value) else value

    # The objective has one minimum. A grid that zooms in is not misled where ψ overflows.
    low, high = -40.0, min(math.log(limit), 40.0) - 1e-12
    for _ in range(10):
        grid = [low + (high - low) * at / 40 for at in range(41)]
        best = min(range(41), key=lambda at: objective(grid[at]))
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, 40)]
    return objective(grid[best])


def cumulant_bound(
    product_divergence: Any,
    joint_divergence: Any,
    psi_plus: Cumulant,
    psi_minus: Cumulant | None = None,
    *,
    limits: tuple[float, float] = (math.inf, math.inf),
) -> tuple[float, float]:
    """The lowest and the highest value that the expected gap can have.

    This is Theorem 1 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Zeros for the first argument and I(W;Zᵢ) for the second give eqs. 11–12. The lautum information for the first and
    zeros for the second give eqs. 13–14.

    Args:
        product_divergence: Aᵢ, the KL from the product of the marginals to the auxiliary joint, for each example.
        joint_divergence: Bᵢ, the KL from the true joint to it.
        psi_plus: Bounds the loss's cumulant generating function at λ under the auxiliary joint.
        psi_minus: Bounds it at −λ. The default is `psi_plus`.
        limits: The λ up to which each holds.

    Examples:
        >>> [round(each, 6) for each in bounds.cumulant_bound(0, 0.5, lambda s: s**2 / 2)]
        [-1.0, 1.0]
    """
    a, b = as_values("product_divergence", product_divergence), as_values("joint_divergence", joint_divergence)

    def dual(values: torch.Tensor, psi: Cumulant, limit: float) -> float:
        return sum(inverse_legendre_dual(value, psi, limit) for value in values.flatten().tolist()) / values.numel()

    plus, minus = (psi_plus, limits[0]), (psi_minus or psi_plus, limits[1])
    return -(dual(a, *minus) + dual(b, *plus)), dual(a, *plus) + dual(b, *minus)


def auxiliary_bound(product_divergence: Any, joint_divergence: Any, sigma: float) -> float:
    """The mean of 2σ √(Aᵢ + Bᵢ), for a loss that is σ-subgaussian under the auxiliary joint.

    This is Theorem 2 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Examples:
        >>> bounds.auxiliary_bound([0.5], [0.5], sigma=0.5)
        1.0
    """
    total = as_values("product_divergence", product_divergence) + as_values("joint_divergence", joint_divergence)
    return _root_mean(4 * total, sigma)


def jensen_shannon_bound(information: Any, sigma: float) -> float:
    """The mean of 2σ √(2 I_JS(W;Zᵢ)), which bounds the absolute expected gap.

    This is Corollary 1 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Args:
        information: One value for each training example.
        sigma: The loss is σ-subgaussian under the mean of the joint and the product. For a loss in [a, b], (b − a) / 2.

    Examples:
        >>> bounds.jensen_shannon_bound([0.125], sigma=0.5)
        0.5
    """
    information = as_values("information", information)
    if information.max() > math.log(2) + 1e-6:
        raise ValueError(f"Jensen-Shannon information is at most log 2 nats, got {information.max():.4g}.")
    return auxiliary_bound(information, information, sigma)


def mutual_information_bound(information: Any, sigma: float) -> float:
    """The mean of σ √(2 I(W;Zᵢ)), for a loss that is σ-subgaussian under the product of the marginals.

    This is eq. 19 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Args:
        information: One value for each training example.
        sigma: For a loss in [a, b], (b − a) / 2.

    Examples:
        >>> bounds.mutual_information_bound([0.5], sigma=0.5)
        0.5
    """
    return _root_mean(2 * as_values("information", information), sigma)


def lautum_information_bound(information: Any, sigma: float) -> float:
    """The mean of σ √(2 L(W;Zᵢ)), for a loss that is σ-subgaussian under the joint.

    This is eqs. 13 and 14 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Examples:
        >>> bounds.lautum_information_bound([0.5], sigma=0.5)
        0.5
    """
    return mutual_information_bound(information, sigma)


def jensen_shannon_cap(sigma: float) -> float:
    """The most that the Jensen-Shannon bound can be, 2σ √(2 log 2).

    This is Proposition 1 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Examples:
        >>> round(bounds.jensen_shannon_cap(0.5), 3)
        1.177
    """
    return jensen_shannon_bound(math.log(2), sigma)


def pinsker_bound(information: float) -> float:
    """√(2 I), the most that the total variation can be: eq. 29 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).

    Examples:
        >>> bounds.pinsker_bound(0.5)
        1.0
    """
    checks.non_negative("information", information)
    return math.sqrt(2 * information)


def jensen_shannon_limit(*, information: float | None = None, variation: float | None = None) -> float:
    """The most that the Jensen-Shannon information can be, from the mutual information or the total variation.

    These are eqs. 28 and 30 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).
    Given both, it is the lower of the two.

    Examples:
        >>> round(bounds.jensen_shannon_limit(information=0.5), 3)
        0.347
    """
    variations = [] if information is None else [pinsker_bound(information)]
    if variation is not None:
        checks.non_negative("variation", variation)
        variations.append(variation)
    if not variations:
        raise TypeError("Pass `information=`, `variation=` or both.")
    return math.log(2) * min(variations) / 2


def jensen_shannon_is_tighter(information: Any) -> bool:
    """Whether every I(W;Zᵢ) is at least 8 log² 2 nats, which makes the Jensen-Shannon bound the lower of the two.

    This is Proposition 2 of [Aminian et al. (2020)](https://arxiv.org/abs/2010.12664).
    Below that, either bound may be the lower.

    Examples:
        >>> bounds.jensen_shannon_is_tighter([4.0, 5.0]), bounds.jensen_shannon_is_tighter([1.0, 5.0])
        (True, False)
    """
    return bool((as_values("information", information) >= 8 * math.log(2) ** 2).all())


def _root_mean(values: torch.Tensor, sigma: float) -> float:
    checks.positive("sigma", sigma)
    return sigma * values.sqrt().mean().item()


class GapBounds(NamedTuple):
    """A measured gap, the divergences between the member and the held-out loss, and estimates of the two bounds.

    Examples:
        >>> bounds.estimate_bounds([[0.0, 0.0]], [[0.0, 1.0]]).gap
        0.5
    """

    gap: float
    jensen_shannon: float
    kl: float
    jensen_shannon_bound: float
    mutual_information_bound: float


def estimate_bounds(
    member_losses: Any, held_out_losses: Any, loss_range: tuple[float, float] = (0.0, 1.0), *, bins: int = 20
) -> GapBounds:
    """Estimate both bounds for a real learner, from several runs on resampled training sets.

    The proofs use only the distribution of the loss, so they hold for the divergences between a member's loss and a
    held-out example's. These come from histograms, so each result is an estimate of a bound, not a guarantee.
    It is never below the measured gap.

    Args:
        member_losses: Each run's loss on each of its own training examples, of shape (runs, examples).
        held_out_losses: Each run's loss on examples that it did not train on, of shape (runs, other examples).
        loss_range: The limits of the loss. Clip an unbounded one first.
        bins: Of the histograms. More can only raise the true divergence, and add upward noise.

    Examples:
        >>> result = bounds.estimate_bounds(torch.rand(5, 200) ** 3, torch.rand(5, 300) ** 2)
        >>> result.gap < result.jensen_shannon_bound
        True
    """
    checks.count("bins", bins, least=2)
    low, high = loss_range
    checks.positive("The width of loss_range", high - low)
    losses = [as_float64(member_losses), as_float64(held_out_losses)]
    if not all(each.numel() and ((each >= low) & (each <= high)).all() for each in losses):
        raise ValueError(f"The bounds need losses within loss_range={loss_range}. Clip them, or widen the range.")
    counts = [_histogram((each.flatten() - low) / (high - low), bins) for each in losses]
    member, held_out = (each / each.sum() for each in counts)
    # Half a count where no held-out loss fell keeps the KL finite.
    smoothed = counts[1].where((counts[1] > 0) | (member == 0), 0.5)
    gap = (losses[1].mean() - losses[0].mean()).item()
    sigma = (high - low) / 2
    least_kl = (gap / sigma) ** 2 / 2  # By Pinsker's inequality, which that half count could break.
    divergences = jensen_shannon(member, held_out), max(kl(member, smoothed / smoothed.sum()), least_kl)
    return GapBounds(
        gap,
        *divergences,
        jensen_shannon_bound(divergences[0], sigma),
        mutual_information_bound(divergences[1], sigma),
    )


def _histogram(values: torch.Tensor, bins: int) -> torch.Tensor:
    """Counts at the edges of equal bins on [0, 1]. A value is shared between its two edges, which keeps the mean."""
    below = (values * bins).floor().clamp_max(bins - 1)
    share_above = values * bins - below
    counts = values.new_zeros(bins + 1).index_add_(0, below.long(), 1 - share_above)
    return counts.index_add_(0, below.long() + 1, share_above)
