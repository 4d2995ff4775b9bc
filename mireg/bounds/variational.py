"""The computable parts of Theorem 1 of Vera, Rey Vega and Piantanida. None of them is a guarantee by itself."""

import math
from typing import Any, NamedTuple

from .._utils import checks
from .._utils.precision import as_float64
from .divergences import as_values


def leading_scale(information: float, examples: int) -> float:
    """√I · log n / √n, the order of the gap, for I(X;U) and the size of the training set.

    This is eq. 1 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Examples:
        >>> round(bounds.leading_scale(4.0, examples=100), 3)
        0.921
    """
    checks.non_negative("information", information)
    checks.count("examples", examples)
    return math.sqrt(information / examples) * math.log(examples)


class Constants(NamedTuple):
    """A_δ, B_δ, C_δ and D_δ.

    Examples:
        >>> bounds.theorem_constants(0.05, classes=10, units=8, second_moment=1.0, rarest=0.1)._fields
        ('a', 'b', 'c', 'd')
    """

    a: float
    b: float
    c: float
    d: float


def theorem_constants(delta: float, *, classes: int, units: int, second_moment: float, rarest: float) -> Constants:
    """The constants of eqs. 35 and 36 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Args:
        delta: The probability with which the theorem may fail.
        classes: The number of labels.
        units: The width of the code.
        second_moment: S, a bound on each unit's E[U²|x].
        rarest: The probability of the rarest label.

    Examples:
        >>> round(bounds.theorem_constants(0.05, classes=10, units=8, second_moment=1.0, rarest=0.1).b, 2)
        3.37
    """
    checks.count("classes", classes, least=2)
    checks.count("units", units)
    checks.positive("second_moment", second_moment)
    if not (0 < delta < 1 and 0 < rarest <= 1 / classes + 1e-9):
        raise ValueError(f"delta lies in (0, 1) and rarest in (0, 1 / classes], got {delta} and {rarest}.")
    b = 1 + math.sqrt(math.log((classes + 4) / delta))
    log_volume = units / 2 * math.log(4 * math.pi * math.e * second_moment) - math.log(rarest)
    return Constants(math.sqrt(2) * b, b, log_volume * math.sqrt(classes) * b, math.sqrt((classes + 4) / delta))


class Fit(NamedTuple):
    """The line gap ≤ a √I + b, and how far above the gaps it lies on average.

    Examples:
        >>> bounds.tightest_fit([0, 4], [1, 2]).slack
        0.0
    """

    a: float
    b: float
    slack: float


def tightest_fit(information: Any, gaps: Any) -> Fit:
    """The line a √I + b, with a ≥ 0, that lies above every run of a β sweep with the least mean slack.

    This is eq. 176 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Examples:
        >>> bounds.tightest_fit(information=[0, 4], gaps=[1, 2])
        Fit(a=0.5, b=1.0, slack=0.0)
    """
    roots = as_values("information", information).flatten().sqrt()
    gaps = as_float64(gaps).flatten()
    if gaps.shape != roots.shape or not (gaps + roots).isfinite().all():
        raise ValueError(f"Expected one finite gap for each finite information, got {len(gaps)} and {len(roots)}.")
    # The best line is the edge of the points' upper hull that spans their mean root.
    left, right = roots <= roots.mean(), roots > roots.mean()
    slopes = (gaps[right] - gaps[left, None]) / (roots[right] - roots[left, None])
    heights = gaps[left, None] + slopes * (roots.mean() - roots[left, None])
    # Where the mean falls on a point, several lines share the height, and the steepest of them is the hull's edge.
    a = max(slopes[heights >= heights.max() - 1e-12].max().item(), 0.0) if slopes.numel() else 0.0
    b = (gaps - a * roots).max().item()
    return Fit(a, b, (a * roots + b - gaps).mean().item())
