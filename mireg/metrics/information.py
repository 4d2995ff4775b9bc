"""The information between a bottleneck's input and its code."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils import checks
from .._utils.nested import logits_of
from ..estimators import pairwise
from ..estimators.accumulator import Accumulator
from ..estimators.codes import Codes, EstimatorError, only_call
from ..estimators.drift import Drift
from ..estimators.kernels import kernel_for
from ..estimators.moments import FOLDS
from ..layers.calls import LayerCall
from ..rates.reading import Forward, RateError, labelled_in
from .base import InformationMetric

ESTIMATORS = "kl", "marginal", "covariance", "leave_one_out", "contrastive"
_NEAR_CEILING = 1.0  # In nats.


def at_ceiling(lower: float, examples: int) -> bool:
    """Whether a contrastive bound is so near log N that it says more about N than about the code."""
    return lower > math.log(examples) - _NEAR_CEILING


class _CodeMetric(InformationMetric):
    nats: Tensor
    count: Tensor
    misaligned: Tensor

    def __init__(
        self,
        estimator: str,
        layer: str | None,
        unit: str,
        examples: int,
        seed: int,
        ignore_index: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(unit, layer, examples, seed, **kwargs)
        self.estimator = estimator
        self.ignore_index = ignore_index
        self._drifts: dict[str, Drift] = {}
        self._hidden: Tensor | float = 0.0  # What they have added to `nats` so far.
        self.add_sum("nats")
        self.add_sum("count", dtype=torch.long)
        self.add_sum("misaligned", dtype=torch.long)

    def update(self, preds: Any, target: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            preds: The model's output, or a `layer.posterior(x)`.
            target: Optional. Examples and tokens whose target is `ignore_index` are left out.
            mask: As in `mireg.rate`.
        """
        if isinstance(preds, Distribution):
            if self.estimator == "kl":
                raise ValueError('A posterior has no prior for "kl". Pass the model\'s output, or use "marginal".')
            return self._add_codes(Codes.of(preds, mask))
        logits = logits_of(preds)
        self._follow(logits)
        forward, is_the_output = self._forward_behind(logits)
        labelled = labelled_in(logits, target, self.ignore_index)
        if labelled is not None and is_the_output:
            forward.keep_labelled(labelled)
        elif labelled is not None:  # It is reported by `compute`, because looking would wait for the device.
            self.misaligned = self.misaligned + (~labelled).sum().to(self.device)
        if mask is not None:
            forward.keep(mask)
        if self.estimator == "kl":
            return self._add_rates(forward)
        self._add_codes(Codes.of_a_call(only_call(self._chosen(forward)), forward.size))

    def compute(self) -> Tensor:
        """The value for each example, in `unit`. NaN before any example."""
        if not (self._in_forward or self.misaligned.is_meta) and self.misaligned:
            raise RateError("Some targets are ignored, and only the model's own output lines up with them. Pass that.")
        if self.estimator == "kl":
            return self._in_unit(self.nats / self.count)
        try:
            if (accumulator := self._accumulator()) is not None:
                return self._in_unit(self._estimate(accumulator))
        except EstimatorError:
            if not self._in_forward:
                raise
        return torch.full((), math.nan, device=self.device)

    def reset(self) -> None:
        super().reset()
        if not self._in_forward:
            self._drifts = {}
            self._hidden = 0.0

    def sync(self, *args: Any, **kwargs: Any) -> None:
        # It runs before every `compute`. A layer counts for at least what the best single prior would have charged.
        if self._drifts and not (self._in_forward or self._is_synced):
            hidden: Any = sum(drift.hidden_nats().to(self.nats) for drift in self._drifts.values())
            self.nats = self.nats + (hidden - self._hidden)
            self._hidden = hidden
        super().sync(*args, **kwargs)

    def _add_rates(self, forward: Forward) -> None:
        nats, examples = self.nats, forward.examples()
        for each in self._chosen(forward):
            call = each.call
            nats = nats + each.nats().to(nats.device)
            if isinstance(call, LayerCall) and (fit := call.batch_fit(each.mask)) is not None:
                name = f"{call.layer.name} {call.layer.out_features}"
                (self._drifts.get(name) or self._drifts.setdefault(name, Drift())).add(fit, each.positions())
        count = self.count + (examples.to(nats.device) if isinstance(examples, Tensor) else examples)
        vars(self).update(nats=nats, count=count)  # A module's own `__setattr__` would take as long as all the rest.

    def _add_codes(self, codes: Codes) -> None:
        if not codes.examples:
            return
        like = codes.fields[0]
        self._follow(like)
        if self.estimator in ("marginal", "covariance"):
            full = self.estimator == "covariance"
            folds = None if full else (self._seen + torch.arange(codes.examples, device=like.device)) % FOLDS
            return self._add(Accumulator.of_moments(codes, folds, full), codes.examples)
        accumulator = Accumulator.of_a_sample(codes, self._next_seed())
        if accumulator.sample.size:
            pairwise.check_size(self.examples, (accumulator.sample.width - 2) // len(codes.fields))
            self._add(accumulator, codes.examples)

    def _estimate(self, accumulator: Accumulator) -> Tensor:
        if accumulator.moments is not None:
            moments = accumulator.moments.in_float64()
            return moments.covariance() if moments.full else moments.marginal_by_fold().sum() / moments.examples.sum()
        values = accumulator.posteriors(self.examples)[1]
        kernel = kernel_for(accumulator.family, values, self.seed)
        if self.estimator == "jensen_shannon":
            return pairwise.jensen_shannon(kernel).mean()
        lower, upper = (terms.mean() for terms in pairwise.bracket(kernel))
        if self.estimator == "leave_one_out":
            return upper
        if at_ceiling(lower.item(), len(values)) and not self._in_forward:
            warnings.warn(
                f"The contrastive bound is at its ceiling, log {len(values)} = {math.log(len(values)):.2f} nats. "
                "The information may be far higher: compare an upper bound, or use more `examples`.",
                stacklevel=2,
            )
        return lower.clamp_max(math.log(len(values)))


class MutualInformation(_CodeMetric):
    """A bound on I(X;U), the information between a bottleneck's input and its sampled code, for each example.

    Args:
        estimator: An upper bound in expectation: "kl" (the rate), "marginal" (a fitted factorized prior), "covariance"
            (the best Gaussian prior) or "leave_one_out" (a mixture of the other examples). Or "contrastive", a lower
            bound in expectation that cannot exceed log `examples`.
        layer: The name of one bottleneck, or a dotted part of it. Without it, "kl" gives the total.
        unit: "nats" or "bits".
        examples: The size of the uniform sample that "leave_one_out" and "contrastive" keep.
        seed: Seeds that sample and its noise. The global random stream is left alone.
        ignore_index: The target that marks padding.
        **kwargs: The settings of `torchmetrics.Metric`.

    Examples:
        >>> information = mireg.MutualInformation("covariance")
        >>> information.update(torch.distributions.Normal(torch.randn(20000, 1), 1.0))
        >>> round(information.compute().item(), 1)  # The truth is log(2) / 2.
        0.3
    """

    def __init__(
        self,
        estimator: str = "kl",
        *,
        layer: str | None = None,
        unit: str = "nats",
        examples: int = 4096,
        seed: int = 0,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        checks.one_of("estimator", estimator, ESTIMATORS)
        super().__init__(estimator, layer, unit, examples, seed, ignore_index, **kwargs)


class JensenShannonInformation(_CodeMetric):
    """An estimate of the Jensen-Shannon information between a bottleneck's input and its code. At most log 2.

    It is the value for the sampled examples, which is low when they are few. The arguments are those of
    `MutualInformation`.

    Examples:
        >>> information = mireg.JensenShannonInformation(unit="bits")
        >>> round(information(torch.distributions.Normal(torch.randn(2000, 8), 0.01)).item(), 1)
        1.0
    """

    def __init__(
        self,
        *,
        layer: str | None = None,
        unit: str = "nats",
        examples: int = 4096,
        seed: int = 0,
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__("jensen_shannon", layer, unit, examples, seed, ignore_index, **kwargs)
