"""The interval that `measure` and `probe` give for one layer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .._utils.precision import in_float64, no_autocast
from ..estimators import mixture, pairwise
from ..estimators.accumulator import Accumulator
from ..estimators.codes import Codes, EstimatorError, Family
from ..estimators.kernels import Kernel, folds_of, kernel_for
from ..estimators.moments import FOLDS, Moments
from ..rates.reading import MaskedCall, RateError
from .information import at_ceiling
from .intervals import Bracket, Estimate, Mean, least_upper_limit
from .near_copies import clusters_among
from .repeats import Repeats
from .report import LayerReport

_MAX_COVARIANCE = 2048  # Lower than the metric's limit, because each fold keeps a matrix.
_PENDING_VALUES = 2**21  # Small batches are gathered, because a covariance is updated faster from many rows at once.
_LOOSE = 1.0  # The mixture prior is tried when the other bounds are this many nats apart.


class LayerMeasurement:
    """Feeds one layer's codes to both kinds of accumulator. Examples with one identity go into one fold."""

    def __init__(self, examples: int, seed: int) -> None:
        self.examples = examples
        self.seed = seed
        #: After `report`: the share of the sample that is no near-copy of another example.
        self.share_apart = 1.0
        self._rates: list[Tensor] = []
        self._pending: list[tuple[Codes, Tensor]] = []
        self._pending_values = 0
        self._kept: dict[str, Accumulator | None] = {}  # None for a kind that was refused.
        self._notes: dict[str, None] = {}

    def add(self, masked: MaskedCall, identities: Tensor) -> None:
        """`identities` has one entry for each example."""
        rates = masked.by_example(masked.call.kl(masked.mask), len(identities)).sum(1)
        if masked.mask is not None:
            rates = rates[masked.by_example(masked.mask, len(identities)).any(1)]
        if not len(rates):
            return
        self._rates.append(in_float64(rates).cpu())
        with self._unless_refused():
            codes = Codes.of_a_call(masked, len(identities))
            if self._pending and not _can_be_joined(self._pending[0][0], codes):
                self._flush()
            self._pending.append((codes, identities))
            self._pending_values += codes.fields[0].numel()
            if self._pending_values >= _PENDING_VALUES:
                self._flush()

    def report(self, risk: float, repeats: Repeats) -> LayerReport:
        """`risk` is that of each end."""
        self._flush()
        moments = getattr(self._kept.get("moments"), "moments", None)
        per_unit = None if moments is None else moments.in_float64().per_unit().float().cpu()
        uppers: dict[str, Mean] = {}
        lower = None
        if (sampled := self._kept.get("sample")) is not None:
            with self._unless_refused():
                identities, values = sampled.posteriors(self.examples)
                groups, self.share_apart = groups_of(identities, values[:, 0], repeats)
                if self.share_apart < 1:  # The streamed folds have torn the clusters apart.
                    codes = Codes(sampled.family, tuple(field.unsqueeze(1) for field in values.unbind(1)))
                    moments = Moments.of(codes, folds_of(len(values), groups, values.device), _has_a_covariance(codes))
                lower, uppers = self._pairwise_bounds(sampled.family, values, groups)
        if moments is not None:
            with self._unless_refused():
                uppers = {**_moment_bounds(moments.in_float64()), **uppers}
        rates = torch.cat(self._rates)
        uppers = {"kl": Mean.of(rates, math.ceil(repeats.independent_of(len(rates)) * self.share_apart)), **uppers}
        if lower is not None and sampled is not None and sampled.family == Family.NORMAL:
            uppers.update(self._mixture_bound(values, groups, lower, uppers))
        estimates = {name: mean.estimate for name, mean in uppers.items()}
        if lower is not None:
            estimates["contrastive"] = lower.estimate
        tightest, upper_limit = least_upper_limit(uppers, risk)
        bracket = Bracket.between(Estimate(0.0, 0.0) if lower is None else lower.lower_limit(risk), upper_limit)
        ceiling = lower is not None and at_ceiling(lower.estimate.value, round(lower.examples))
        return LayerReport(*bracket, estimates, tightest, per_unit, ceiling, list(self._notes))

    def _flush(self) -> None:
        if not self._pending:
            return
        batches, parts = zip(*self._pending, strict=True)
        self._pending = []
        self._pending_values = 0
        fields = tuple(map(torch.cat, zip(*(each.fields for each in batches), strict=True)))
        mask = None if batches[0].mask is None else torch.cat([each.mask for each in batches])
        codes, identities = Codes(batches[0].family, fields, mask), torch.cat(parts)
        if codes.family != Family.BERNOULLI and not _has_a_covariance(codes):
            self._notes[f'A report leaves out "covariance" above {_MAX_COVARIANCE} units.'] = None
        self.examples = min(self.examples, max(2, pairwise.MAX_ELEMENTS // codes.fields[0][0].numel()))
        self._keep("moments", lambda: Accumulator.of_moments(codes, identities % FOLDS, _has_a_covariance(codes)))
        self._keep("sample", lambda: Accumulator.of_a_sample(codes, hash((self.seed, len(self._rates))), identities))

    def _keep(self, kind: str, build: Callable[[], Accumulator]) -> None:
        if kind in self._kept and self._kept[kind] is None:
            return
        before, self._kept[kind] = self._kept.get(kind), None
        with self._unless_refused():
            self._kept[kind] = build() if before is None else before.merge(build(), self.examples)

    def _pairwise_bounds(self, family: Family, values: Tensor, groups: Tensor | None) -> tuple[Mean, dict[str, Mean]]:
        lower, upper = pairwise_means(kernel_for(family, values, self.seed, groups), groups)
        return lower, {"leave_one_out": upper}

    def _mixture_bound(
        self, values: Tensor, groups: Tensor | None, lower: Mean, uppers: dict[str, Mean]
    ) -> dict[str, Mean]:
        best = min(mean.estimate.value for mean in uppers.values())
        if best - lower.estimate.value <= _LOOSE or values.shape[2] > _MAX_COVARIANCE:
            return {}
        with no_autocast(values):
            terms = mixture.upper_terms(values, folds_of(len(values), groups, values.device), self.seed)
        return (
            {} if terms is None else {"mixture": Mean.of(terms, math.ceil(len(terms) * lower.examples / len(values)))}
        )

    @contextmanager
    def _unless_refused(self) -> Iterator[None]:
        try:
            yield
        except (EstimatorError, RateError) as reason:
            self._notes[str(reason)] = None


def groups_of(identities: Tensor, points: Tensor, repeats: Repeats) -> tuple[Tensor | None, float]:
    """Numbers that only copies and near-copies share, if there are any, and the share of the inputs that are apart."""
    groups = repeats.groups(identities)
    if repeats.grouped:
        return groups, 1.0
    inputs, of_each = identities.unique(return_inverse=True)
    rows = torch.arange(len(points), device=points.device)
    first, order = (
        rows.new_full(inputs.shape, len(rows)).scatter_reduce(0, of_each.to(rows.device), rows, "amin").sort()
    )
    clusters = clusters_among(points[first])
    if clusters is None:
        return groups, 1.0
    return clusters[order.argsort()][of_each.to(rows.device)].cpu(), len(clusters.unique()) / len(clusters)


def _has_a_covariance(codes: Codes) -> bool:
    return codes.family != Family.BERNOULLI and codes.units <= _MAX_COVARIANCE


def pairwise_means(kernel: Kernel, identities: Tensor | None, excess: Tensor | float = 0.0) -> tuple[Mean, Mean]:
    """The contrastive lower bound and the leave-one-out upper bound, to whose terms `excess` is added."""
    distinct = None if identities is None else len(identities.unique())
    lower, upper = pairwise.bracket(kernel, identities)
    return Mean.of(lower, distinct), Mean.of(upper + excess, distinct)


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
