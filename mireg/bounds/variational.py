"""The computable parts of Theorem 1 of Vera, Rey Vega and Piantanida. None of them is a guarantee by itself."""

import math
from typing import Any, NamedTuple

import torch

from .. import checks
from .divergences import as_values


def leading_scale(information: float, examples: int) -> float:
    """√I · log n / √n, the order of the gap (eq. 1), for I(X;U) and the size of the training set."""
    checks.non_negative("information", information)
    checks.count("examples", examples)
    return math.sqrt(information / examples) * math.log(examples)


class Constants(NamedTuple):
    """A_δ, B_δ, C_δ and D_δ."""

    a: float
    b: float
    c: float
    d: float


def theorem_constants(delta: float, *, classes: int, units: int, second_moment: float, rarest: float) -> Constants:
    """The constants of eqs. 35–36.

    Args:
        delta: The probability with which the theorem may fail.
        classes: The number of labels.
        units: The width of the code.
        second_moment: S, a bound on each unit's E[U²|x].
        rarest: The probability of the rarest label.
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
    """The line gap ≤ a √I + b, and how far above the gaps it lies on average."""

    a: float
    b: float
    slack: float


def tightest_fit(information: Any, gaps: Any) -> Fit:
    """The a ≥ 0 and b of eq. 176 that lie above every run of a β sweep with the least mean slack."""
    roots = as_values("information", information).flatten().sqrt()
    gaps = torch.as_tensor(gaps, dtype=torch.float64).cpu().flatten()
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
