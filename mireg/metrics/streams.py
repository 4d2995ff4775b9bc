"""What `measure` and `probe` keep of one layer, and the interval that it gives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._utils.precision import in_float64, no_autocast
from ..estimators import mixture, pairwise
from ..estimators.accumulator import Accumulator
from ..estimators.codes import Codes, EstimatorError, Family
from ..estimators.kernels import Kernel, kernel_for
from ..estimators.moments import FOLDS, Moments
from ..rates.reading import Charge
from .information import at_ceiling
from .intervals import Bracket, Estimate, Mean, least_upper_limit
from .repeats import Repeats
from .report import LayerReport

_MAX_COVARIANCE = 2048  # Lower than the metric's limit, because each fold keeps a matrix.
_PENDING_VALUES = 2**21  # Small batches are gathered, because a covariance is updated faster from many rows at once.
_LOOSE = 1.0  # The mixture prior is tried when the other bounds are this many nats apart.


class LayerStream:
    """The codes of one layer. Copies of an example have one identity, and go into one fold."""

    def __init__(self, examples: int, seed: int) -> None:
        self.examples = examples
        self.seed = seed
        self.rates: list[Tensor] = []
        self._pending: list[tuple[Codes, Tensor]] = []
        self._with_moments: Accumulator | None = None
        self._with_sample: Accumulator | None = None
        self._seen = 0
        self._notes: dict[str, None] = {}
        self._sample_refused = False

    def add(self, charge: Charge, identities: Tensor) -> None:
        """`identities` has one entry for each example."""
        rates = charge.by_example(charge.kl(), len(identities)).sum(1)
        if charge.mask is not None:
            rates = rates[charge.by_example(charge.mask, len(identities)).any(1)]
        if not len(rates):
            return
        self.rates.append(in_float64(rates).cpu())
        with self._unless_refused(ends_the_sample=True):
            codes = Codes.charged(charge, len(identities))
            if self._pending and not _can_be_joined(self._pending[0][0], codes):
                self._flush()
            self._pending.append((codes, identities))
            if sum(each.fields[0].numel() for each, _ in self._pending) >= _PENDING_VALUES:
                self._flush()

    def report(self, risk: float, repeats: Repeats) -> LayerReport:
        """`risk` is that of each end."""
        self._flush()
        rates = torch.cat(self.rates)
        uppers = {"kl": Mean.of(rates, repeats.independent_of(len(rates)))}
        per_unit = None
        if self._with_moments is not None and self._with_moments.moments is not None:
            moments = self._with_moments.moments.in_float64()
            per_unit = moments.per_unit().float().cpu()
            with self._unless_refused():
                uppers.update(_moment_bounds(moments))
        lower = None
        if self._with_sample is not None:
            with self._unless_refused():
                lower = self._add_pairwise_bounds(self._with_sample, uppers, repeats)
        estimates = {name: mean.estimate for name, mean in uppers.items()}
        lower_limit = Estimate(0.0, 0.0)
        if lower is not None:
            estimates["contrastive"] = lower.estimate
            lower_limit = lower.lower_limit(risk)
        bracket = Bracket.between(lower_limit, least_upper_limit(uppers.values(), risk))
        ceiling = lower is not None and at_ceiling(lower.estimate.value, round(lower.examples))
        return LayerReport(*bracket, estimates, per_unit, ceiling, list(self._notes))

    def _flush(self) -> None:
        if not self._pending:
            return
        batches, identities = zip(*self._pending, strict=True)
        self._pending = []
        fields = tuple(map(torch.cat, zip(*(each.fields for each in batches), strict=True)))
        mask = None if batches[0].mask is None else torch.cat([each.mask for each in batches])
        codes = Codes(batches[0].family, fields, mask)
        self._add_moments(codes, torch.cat(identities))
        self._add_sample(codes, torch.cat(identities))
        self._seen += codes.examples

    def _add_moments(self, codes: Codes, identities: Tensor) -> None:
        full = codes.family != Family.BERNOULLI and codes.units <= _MAX_COVARIANCE
        if codes.family != Family.BERNOULLI and not full:
            self._notes[f'A report leaves out "covariance" above {_MAX_COVARIANCE} units.'] = None
        new = Accumulator(0, codes.family, codes.fields[0].new_zeros(()), Moments.of(codes, identities % FOLDS, full))
        self._with_moments = new if self._with_moments is None else self._with_moments.merge(new, self.examples)

    def _add_sample(self, codes: Codes, identities: Tensor) -> None:
        if self._sample_refused:
            return
        with self._unless_refused(ends_the_sample=True):
            if codes.mask is not None:
                identities = identities[codes.mask.any(1).cpu()]
            new = Accumulator(0, codes.family, codes.fields[0].new_zeros(()))
            new = new.with_sample(codes, hash((self.seed, self._seen)), identities)
            self.examples = min(self.examples, max(2, pairwise.MAX_ELEMENTS // codes.fields[0][0].numel()))
            self._with_sample = new if self._with_sample is None else self._with_sample.merge(new, self.examples)
        if self._sample_refused:
            self._with_sample = None

    def _add_pairwise_bounds(self, kept: Accumulator, uppers: dict[str, Mean], repeats: Repeats) -> Mean:
        identities, values = kept.sample(self.examples)
        lower, upper = pairwise_means(kernel_for(kept.family, values, self.seed), repeats.groups(identities))
        uppers["leave_one_out"] = upper
        best = min(mean.estimate.value for mean in uppers.values())
        may_gain = best - lower.estimate.value > _LOOSE
        if may_gain and kept.family == Family.NORMAL and values.shape[2] <= _MAX_COVARIANCE:
            with no_autocast(values):
                terms = mixture.upper_terms(values, identities, self.seed)
            if terms is not None:
                uppers["mixture"] = Mean.of(terms, repeats.independent_of(len(terms)))
        return lower

    @contextmanager
    def _unless_refused(self, ends_the_sample: bool = False) -> Iterator[None]:
        try:
            yield
        except EstimatorError as reason:
            self._notes[str(reason)] = None
            self._sample_refused |= ends_the_sample


def pairwise_means(kernel: Kernel, identities: Tensor | None) -> tuple[Mean, Mean]:
    """The contrastive lower bound and the leave-one-out upper bound."""
    distinct = None if identities is None else len(identities.unique())
    lower, upper = pairwise.bracket(kernel, identities)
    return Mean.of(lower, distinct), Mean.of(upper, distinct)


def _moment_bounds(moments: Moments) -> dict[str, Mean]:
    bounds = {"marginal": Mean.of_folds(moments.marginal_by_fold(), moments.examples)}
    if moments.full:
        # Correlations from fewer examples than units are mostly noise, so they are shrunk.
        units = moments.means.shape[-1]
        shrinkage = min(units / (units + 4 * moments.positions.sum().item()), 1.0) ** 2
        by_fold = moments.covariance_by_fold(shrinkage)
        if math.isfinite(by_fold.sum().item()):
            bounds["covariance"] = Mean.of_folds(by_fold, moments.examples)
    return bounds


def _can_be_joined(first: Codes, second: Codes) -> bool:
    same_shape = first.family == second.family and first.fields[0].shape[1:] == second.fields[0].shape[1:]
    return same_shape and (first.mask is None) == (second.mask is None)
