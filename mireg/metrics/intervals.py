"""From estimates of bounds to a confidence interval."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

from torch import Tensor


class Estimate(NamedTuple):
    """A value in nats, and its standard error.

    Examples:
        >>> print(mireg.metrics.Estimate(2.5, 0.04))
        2.50 ± 0.04
    """

    value: float
    error: float

    def __float__(self) -> float:
        return float(self.value)

    def __str__(self) -> str:
        return f"{self.value:.2f} ± {self.error:.2f}"


class Bracket(NamedTuple):
    """The two ends of a confidence interval. Each `value` allows for the error already.

    Examples:
        >>> print(mireg.metrics.Bracket(mireg.metrics.Estimate(2.0, 0.1), mireg.metrics.Estimate(2.5, 0.1)))
        2.00 to 2.50
    """

    lower: Estimate
    upper: Estimate

    @staticmethod
    def between(lower: Estimate, upper: Estimate) -> "Bracket":
        """No information is negative. Ends that cross stay crossed."""
        return Bracket(lower._replace(value=max(lower.value, 0.0)), upper._replace(value=max(upper.value, 0.0)))

    @property
    def is_crossed(self) -> bool:
        """Both ends allow for sampling error, so this shows that an assumption has failed."""
        return self.lower.value > self.upper.value

    def __str__(self) -> str:
        if self.is_crossed:
            return f"unknown: at least {self.lower.value:.2f}, and yet at most {self.upper.value:.2f}"
        if self.upper.value == math.inf:
            return f"at least {self.lower.value:.2f}"
        return f"{self.lower.value:.2f} to {self.upper.value:.2f}"


class Mean(NamedTuple):
    """A sample mean, with what a confidence limit needs to know of the sample."""

    estimate: Estimate
    examples: float
    degrees_of_freedom: float
    skewness: float = 0.0

    @staticmethod
    def of(terms: Tensor, distinct: int | None = None) -> "Mean":
        """Of one term for each example, of which only `distinct` may be independent."""
        examples = len(terms) if distinct is None else distinct
        centred = terms - terms.mean()
        spread = centred.square().mean().sqrt()
        skewness = (centred / spread).pow(3).mean().nan_to_num(0, 0, 0).item()
        error = spread.item() / math.sqrt(max(examples - 1, 1))
        return Mean(Estimate(terms.mean().item(), error), examples, max(examples - 1, 1), skewness)

    @staticmethod
    def of_folds(sums: Tensor, counts: Tensor) -> "Mean":
        sums = sums[counts > 0]
        counts = counts[counts > 0]
        mean = sums.sum() / counts.sum()
        variance = (sums - mean * counts).square().sum() * len(sums) / (len(sums) - 1)
        error = variance.sqrt() / counts.sum()
        return Mean(Estimate(mean.item(), error.item()), counts.sum().item(), len(sums) - 1)

    def upper_limit(self, risk: float) -> Estimate:
        """A value that the expectation passes with probability `risk` at most, to a good approximation."""
        # Inputs too rare to have been seen may still carry about log n nats each.
        unseen = _unseen_share(risk, self.examples) * math.log(self.examples + 1) / 2
        return self.estimate._replace(value=self.estimate.value + self._margin(risk, self.skewness) + unseen)

    def lower_limit(self, risk: float) -> Estimate:
        value = self.estimate.value - self._margin(risk, -self.skewness)
        return self.estimate._replace(value=value * (1 - min(_unseen_share(risk, self.examples) / 2, 1)))

    def _margin(self, risk: float, skewness: float) -> float:
        """Student's quantile, with Johnson's correction where the terms have a long tail on this side."""
        z = NormalDist().inv_cdf(1 - risk)
        correction = max(skewness, 0) * (2 * z**2 + 1) / (6 * math.sqrt(self.examples))
        return (_student(z, self.degrees_of_freedom) + correction) * self.estimate.error


def least_upper_limit(means: Mapping[str, Mean], risk: float) -> tuple[str, Estimate]:
    """The least of several upper limits, by name. They share the risk, since the least is the likeliest to fail."""
    limits = {name: mean.upper_limit(risk / len(means)) for name, mean in means.items()}
    finite = [name for name, limit in limits.items() if math.isfinite(limit.value)]
    least = min(finite, key=limits.__getitem__, default=next(iter(limits)))
    return least, limits[least]


def _unseen_share(risk: float, examples: float) -> float:
    """The largest share of a population that a sample misses entirely with probability `risk`."""
    return -math.log(risk) / max(examples, 1)


def _student(z: float, degrees: float) -> float:
    """The Cornish-Fisher series for the quantile of Student's distribution at the normal quantile `z`."""
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / degrees**order for order, term in enumerate(terms, 1))
