"""The information between a bottleneck's input and its code."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import checks, masks
from ..rates import Batch
from ..tracking import match_name
from .base import InformationMetric
from .pairwise import Kernel
from .posteriors import Posteriors, Unservable, only_charges
from .summaries import Layout, MomentSummary, Reservoir, check_layout

ESTIMATORS = "kl", "marginal", "covariance", "leave_one_out", "contrastive"


def at_ceiling(lower: float, examples: int) -> bool:
    """Whether a contrastive bound is so near log N that it says more about N than about the code."""
    return lower > math.log(examples) - 1


class _CodeMetric(InformationMetric):
    parts: Any  # A list of tensors, or their concatenation while the ranks are synced.
    layout: Tensor
    nats: Tensor
    count: Tensor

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
        checks.count("examples", examples, least=2)
        if not (layer is None or isinstance(layer, str)):
            raise TypeError(f"`layer` is a name from `mireg.bottlenecks(model)`, got {type(layer).__name__}.")
        super().__init__(unit, (estimator, layer, examples, seed, ignore_index), **kwargs)
        self.estimator, self.layer, self.seed, self.ignore_index = estimator, layer, seed, ignore_index
        self._in_forward = False
        self.summary: MomentSummary | Reservoir | None = None
        if estimator == "kl":
            self.add_state("nats", torch.zeros((), dtype=torch.float64), "sum")
            self.add_state("count", torch.zeros((), dtype=torch.long), "sum")
            return
        moments = estimator in ("marginal", "covariance")
        self.summary = MomentSummary(full=estimator == "covariance") if moments else Reservoir(examples, seed)
        self.add_state("parts", [], "cat")
        self.add_state("layout", torch.zeros(2, dtype=torch.long), "max")

    def update(self, preds: Any, target: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            preds: The model's output, or a `layer.posterior(x)`.
            target: Optional. Examples and tokens whose target is `ignore_index` are left out.
            mask: As in `mireg.rate`.
        """
        if isinstance(preds, Distribution):
            if self.summary is None:
                raise ValueError('A posterior has no prior for "kl". Pass the model\'s output, or use "marginal".')
            return self._add(Posteriors.of(preds, mask))
        batch = Batch(preds, mask, masks.labelled(target, self.ignore_index))
        layers = {} if self.layer is None else {call.layer.name: call.layer for call, _ in batch.charges}
        name = None if self.layer is None else match_name(self.layer, layers)
        if self.summary is not None:
            for charge in only_charges(batch, name):
                self._add(Posteriors.charged(charge))
            return
        with torch.no_grad():
            rates, kept = batch.rates([] if name is None else [layers[name]]), batch.kept()
            self._follow(rates)
            self.nats.add_(rates.sum())
            self.count.add_(batch.examples if kept is None else kept.sum())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value: NaN if it is too small for the estimator."""
        if self.summary is None:
            return super().forward(*args, **kwargs)
        before = self._layout()
        self._in_forward = True
        try:
            value = super().forward(*args, **kwargs)
        finally:
            self._in_forward = False
        check_layout(before, self._layout())
        if self.parts:
            self.parts = self.summary.compact(self.parts, self._layout())
        return value

    def reset(self) -> None:
        super().reset()
        if self.summary is not None and not self._in_forward:
            self.summary.restart()

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if self.summary is not None and not self._is_synced and not self.parts:
            self.parts = [self.layout.new_empty(0, dtype=torch.float64)]  # An idle rank must send the same dtype.
        super().sync(*args, **kwargs)

    def compute(self) -> Tensor:
        """The value for each example, in `unit`. NaN before any example."""
        if self.summary is None:
            return self._in_unit(self.nats / self.count)
        parts = [self.parts] if isinstance(self.parts, Tensor) else self.parts
        try:
            if any(map(len, parts)):
                return self._in_unit(self._estimate(self.summary.read(parts, self._layout())))
        except Unservable:
            if not self._in_forward:
                raise
        return torch.tensor(math.nan, device=self.device)

    def _estimate(self, summary: Any) -> Tensor:
        if isinstance(self.summary, MomentSummary):
            return summary.covariance() if self.summary.full else summary.marginal()
        kernel = Kernel(summary, self.seed)
        if self.estimator == "jensen_shannon":
            return kernel.jensen_shannon().mean()
        lower, upper = (terms.mean() for terms in kernel.bracket())
        if self.estimator == "leave_one_out":
            return upper
        if at_ceiling(lower.item(), kernel.size) and not self._in_forward:
            warnings.warn(
                f"The contrastive bound is at its ceiling, log {kernel.size} = {math.log(kernel.size):.2f} nats. "
                "The information may be far higher: compare an upper bound, or use more `examples`.",
                stacklevel=2,
            )
        return lower

    def _layout(self) -> Layout:
        fields, units = self.layout.tolist()
        return fields, units

    def _add(self, posteriors: Posteriors) -> None:
        assert self.summary is not None
        if len(posteriors.values):
            part, layout = self.summary.describe(posteriors)
            check_layout(self._layout(), layout)
            self._follow(part)
            self.layout.copy_(torch.tensor(layout))
            # In place, because a MetricCollection may share this list.
            self.parts[:] = self.summary.compact([*self.parts, part], layout)


class MutualInformation(_CodeMetric):
    """A bound on I(X;U), the information between a bottleneck's input and its sampled code, for each example.

    Args:
        estimator: An upper bound: "kl" (the rate), "marginal" (the best factorized prior), "covariance" (the best
            Gaussian prior) or "leave_one_out" (a mixture of the other examples). Or "contrastive", a lower bound
            that cannot exceed log `examples`.
        layer: The name of one bottleneck, or a dotted part of it. Without it, "kl" gives the total.
        unit: "nats" or "bits".
        examples: The size of the uniform sample that "leave_one_out" and "contrastive" keep.
        seed: Seeds that sample and its noise. The global random stream is left alone.
        ignore_index: The target that marks padding.
        **kwargs: The settings of `torchmetrics.Metric`.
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
