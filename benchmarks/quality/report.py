"""Differences between methods, paired by seed, and their errors."""

import math
from collections.abc import Iterable
from statistics import mean, median, stdev
from typing import NamedTuple

from ..common import Row

HARMLESS_POINTS = 0.5


class Difference(NamedTuple):
    """A mean, and its standard error."""

    mean: float
    error: float

    @staticmethod
    def of(values: Iterable[float]) -> "Difference":
        values = list(values)
        return Difference(mean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan)

    def is_harmless(self) -> bool:
        return self.mean >= -max(HARMLESS_POINTS, self.error)

    def __str__(self) -> str:
        return f"{self.mean:+.1f} ± {self.error:.1f}"


def at(stage: str, runs: list[Row]) -> list[Row]:
    """The scores of the "last" epoch as it is, or of the one where it "stopped", with its post-processing."""
    return [run[stage] for run in runs]


def points(ours: list[Row], theirs: list[Row], score: str = "accuracy") -> Difference:
    return Difference.of(100 * (one[score] - other[score]) for one, other in zip(ours, theirs, strict=True))


def percent(ours: list[Row], theirs: list[Row]) -> Difference:
    """The change of the NLL."""
    return Difference.of(100 * (one["nll"] / other["nll"] - 1) for one, other in zip(ours, theirs, strict=True))


def across_tasks(differences: Iterable[Difference]) -> str:
    """The error is that between the tasks, and not between the seeds."""
    means = [each.mean for each in differences]
    return f"{Difference.of(means)} ({median(means):+.1f})"


def average(runs: list[Row], name: str) -> float:
    return mean(run[name] for run in runs)


def accuracy_and_nll(scores: list[Row]) -> str:
    return f"{100 * average(scores, 'accuracy'):.1f} / {average(scores, 'nll'):.3f}"
