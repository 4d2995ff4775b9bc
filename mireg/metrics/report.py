"""Every estimator in one pass over a loader, and the tightest bracket that they give."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import checks, masks
from ..loaders import Unpack, read
from ..prediction import observing
from ..rates import Batch, Charge
from .information import ESTIMATORS, at_ceiling
from .moments import Moments
from .pairwise import MAX_ELEMENTS, Kernel
from .posteriors import BERNOULLI, Posteriors, Unservable
from .summaries import Layout, Reservoir, check_layout

_GROUPS = 8  # Of the jackknife that gives the moment estimators their error.
_MAX_COVARIANCE = 2048  # Lower than the metric's limit, because each group keeps a matrix.
_ACTIVE = 0.01


class Estimate(NamedTuple):
    """A value in nats, and its Monte Carlo standard error."""

    value: float
    error: float

    @staticmethod
    def mean_of(terms: Tensor) -> "Estimate":
        return Estimate(terms.mean().item(), terms.std().item() / math.sqrt(len(terms)))

    def __str__(self) -> str:
        return f"{self.value:.2f} ± {self.error:.2f}"


@dataclass(frozen=True)
class LayerReport:
    """The information between one layer's input and its code.

    Attributes:
        estimates: By estimator. "contrastive" is a lower bound, and the others are upper bounds.
        per_unit: An upper bound on each unit's own information, or None for a family that has none.
        at_ceiling: Whether the lower bound is limited by the number of examples.
        notes: Why an estimator is missing.
    """

    estimates: dict[str, Estimate]
    per_unit: Tensor | None
    at_ceiling: bool
    notes: list[str]

    @property
    def lower(self) -> Estimate:
        """The tightest lower bound."""
        return self.estimates.get("contrastive", Estimate(0.0, 0.0))

    @property
    def upper(self) -> Estimate:
        """The tightest upper bound."""
        return min(estimate for name, estimate in self.estimates.items() if name != "contrastive")

    @property
    def active_units(self) -> int | None:
        """The number of units with more than 0.01 nats."""
        return None if self.per_unit is None else int((self.per_unit > _ACTIVE).sum())


@dataclass(frozen=True)
class Report:
    """The information between a model's input and its codes. Print it.

    Attributes:
        layers: By name, in the order that they run.
        examples: How many the loader gave.
    """

    layers: dict[str, LayerReport]
    examples: int

    @property
    def lower(self) -> Estimate:
        """The first layer's lower bound. A later layer's input has noise in it, so its bound is not about X."""
        return next(iter(self.layers.values())).lower

    @property
    def upper(self) -> Estimate:
        """The sum of the layers' tightest upper bounds."""
        values, errors = zip(*(layer.upper for layer in self.layers.values()), strict=True)
        return Estimate(sum(values), sum(errors))

    def __str__(self) -> str:
        lines = [f"I(X;U) is between {self.lower} and {self.upper} nats ({self.examples:,} examples)"]
        for name, layer in self.layers.items():
            active = "" if layer.per_unit is None else f": {layer.active_units} of {len(layer.per_unit)} units active"
            lines += ["", name + active]
            for estimator, estimate in layer.estimates.items():
                side = "upper bound" + ", the tightest" * (estimate is layer.upper)
                if estimator == "contrastive":
                    side = "lower bound" + ", at its ceiling" * layer.at_ceiling
                lines.append(f"  {estimator:<14}{estimate!s:>16}  {side}")
            lines += [f"  {note}" for note in layer.notes]
        return "\n".join(lines)


def measure(
    model: nn.Module, loader: Iterable[Any], *, examples: int = 8192, seed: int = 0, unpack: Unpack | None = None
) -> Report:
    """Bracket the information in each bottleneck, in one pass. The model and the random stream are left as they were.

    Args:
        model: A model with bottlenecks. It runs in eval mode with the noise on.
        loader: Gives inputs, `(inputs, targets)` pairs, or dicts of the model's keywords.
        examples: The size of the sample for the pairwise estimators. It is reduced to fit a wide code in memory.
        seed: Seeds that sample and all the noise.
        unpack: Turns any other batch into `(inputs, targets)`.
    """
    checks.count("examples", examples, least=2)
    streams: dict[str, _Stream] = {}
    devices = {weight.device for weight in model.parameters() if weight.is_cuda}
    with observing(model), torch.random.fork_rng(devices):
        for generator in torch.default_generator, *(torch.cuda.default_generators[each.index] for each in devices):
            generator.manual_seed(seed)
        for args, kwargs, target in read(model, loader, unpack):
            runs: Counter[str] = Counter()
            for charge in Batch(model(*args, **kwargs), labels=masks.labelled(target, -100)).charges:
                name = charge.call.layer.name
                runs[name] += 1
                key = name if runs[name] == 1 else f"{name} (call {runs[name]})"
                streams.setdefault(key, _Stream(examples, seed)).add(charge)
    total = int(max(stream.count for stream in streams.values()))
    if total < 2 * _GROUPS:
        raise ValueError(f"A report needs at least {2 * _GROUPS} examples, got {total}. Use `mireg.rate` for a few.")
    return Report({name: stream.report() for name, stream in streams.items()}, total)


class _Stream:
    """All that is kept of one layer."""

    def __init__(self, examples: int, seed: int) -> None:
        self.count, self.sum, self.squares = 0, 0.0, 0.0
        self.groups: dict[int, Moments] = {}
        self.reservoir: Reservoir | None = Reservoir(examples, seed)
        self.parts: list[Tensor] = []
        self.layout: Layout = (0, 0)
        self.notes: dict[str, None] = {}

    def add(self, charge: Charge) -> None:
        rates = charge.rates(learn=False).double()
        if charge.mask is not None:
            rates = rates[masks.by_example(charge.mask)]
        try:
            if len(rates):
                posteriors = Posteriors.charged(charge)
                self._add_moments(posteriors)
                self._add_sample(posteriors)
        except Unservable as reason:
            self.notes[str(reason)], self.reservoir, self.parts = None, None, []
        self.count += len(rates)
        self.sum += rates.sum().item()
        self.squares += rates.square().sum().item()

    def _add_moments(self, posteriors: Posteriors) -> None:
        values, mask = posteriors
        full = values.shape[2] != BERNOULLI and values.shape[3] <= _MAX_COVARIANCE
        if values.shape[3] > _MAX_COVARIANCE:
            self.notes[f'A report leaves out "covariance" above {_MAX_COVARIANCE} units.'] = None
        for first in range(min(_GROUPS, len(values))):
            rows, group = slice(first, None, _GROUPS), (self.count + first) % _GROUPS
            moments = Moments.of(Posteriors(values[rows], None if mask is None else mask[rows]), full)
            self.groups[group] = self.groups[group].merge(moments) if group in self.groups else moments

    def _add_sample(self, posteriors: Posteriors) -> None:
        if self.reservoir is not None:
            units = posteriors.values.shape[1] * posteriors.values.shape[3]
            self.reservoir.examples = min(self.reservoir.examples, max(2, MAX_ELEMENTS // units))
            part, layout = self.reservoir.describe(posteriors)
            check_layout(self.layout, layout)
            self.parts, self.layout = self.reservoir.compact([*self.parts, part], layout), layout

    def report(self) -> LayerReport:
        mean = self.sum / max(self.count, 1)
        variance = max(self.squares - self.sum * mean, 0) / max(self.count - 1, 1)
        estimates = {"kl": Estimate(mean, math.sqrt(variance / max(self.count, 1)))}
        per_unit, ceiling = None, False
        if len(groups := list(self.groups.values())) > 1:
            whole = reduce(Moments.merge, groups)
            per_unit = whole.per_unit().float().cpu()
            for name in ESTIMATORS[1 : 1 + whole.scatter.ndim]:
                try:
                    estimates[name] = _jackknife(name, whole, groups)
                except Unservable as reason:
                    self.notes[str(reason)] = None
        if self.reservoir is not None and self.count > 1:
            kernel = Kernel(self.reservoir.read(self.parts, self.layout), self.reservoir.seed)
            lower, upper = map(Estimate.mean_of, kernel.bracket())
            estimates.update(leave_one_out=upper, contrastive=lower)
            ceiling = at_ceiling(lower.value, kernel.size)
        return LayerReport(estimates, per_unit, ceiling, list(self.notes))


def _jackknife(estimator: str, whole: Moments, groups: list[Moments]) -> Estimate:
    value = getattr(whole, estimator)().item()
    without = (reduce(Moments.merge, groups[:out] + groups[out + 1 :]) for out in range(len(groups)))
    values = torch.stack([getattr(moments, estimator)() for moments in without])
    return Estimate(value, values.std(correction=0).item() * math.sqrt(len(groups) - 1))
