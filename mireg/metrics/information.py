"""The information between a bottleneck's input and its code."""

import math
import warnings
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils import checks
from .._utils.names import match_name
from .._utils.nested import logits_of
from .._utils.precision import in_widest_float, widest_float
from .._utils.ranks import process_rank
from ..estimators import pairwise
from ..estimators.accumulator import Accumulator, merge_by_layer
from ..estimators.codes import Codes, EstimatorError
from ..estimators.kernels import kernel_for
from ..estimators.moments import FOLDS, Moments
from ..rates.losses import label_marks
from ..rates.reading import Charge, Reading, total
from .base import InformationMetric

ESTIMATORS = "kl", "marginal", "covariance", "leave_one_out", "contrastive"
_NEAR_CEILING = 1.0  # In nats.
_NEWER_SHARE = 0.25  # The state is merged once its newer parts are this large beside the first.


def at_ceiling(lower: float, examples: int) -> bool:
    """Whether a contrastive bound is so near log N that it says more about N than about the code."""
    return lower > math.log(examples) - _NEAR_CEILING


def only_charges(reading: Reading, name: str | None = None) -> list[Charge]:
    """The one call in each forward of the layer `name`, or of the only layer."""
    found = [[each for each in charges if name in (None, each.call.layer.name)] for charges in reading.forwards]
    if any(len(charges) > 1 for charges in found):
        names = [charge.call.layer.name for charge in found[0]]
        raise EstimatorError(
            f"This estimator takes one call of one layer, and the forward ran {names}. Choose one with `layer=`, "
            'use `mireg.measure` for each in turn, or use the "kl" estimator for the total.'
        )
    return [charge for charges in found for charge in charges]


class _CodeMetric(InformationMetric):
    parts: Any  # Packed accumulators: a list of them, or their concatenation while the ranks are synced.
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
        self.estimator = estimator
        self.layer = layer
        self.examples = examples
        self.seed = seed
        self.ignore_index = ignore_index
        self._in_forward = False
        self._seen = 0  # Rows since the last reset. It deals out the folds, and seeds the sample.
        self.add_sum("nats")
        self.add_sum("count", dtype=torch.long)
        self.add_state("parts", [], "cat")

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
        reading = self._read(preds, mask, label_marks(logits_of(preds), target, self.ignore_index))
        names = {call.layer.name for call, _ in reading.charges}
        name = None if self.layer is None else match_name(self.layer, sorted(names))
        with torch.no_grad():
            if self.estimator == "kl":
                self._add_rates(reading, [each for each in reading.charges if name in (None, each.call.layer.name)])
            else:
                for charge in only_charges(reading, name):
                    self._add_codes(Codes.charged(charge, reading.examples_of(charge.call)))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Add a batch, and return its own value: NaN if it is too small for the estimator."""
        self._in_forward = True
        try:
            value = super().forward(*args, **kwargs)
        finally:
            self._in_forward = False
        self._merge_parts()
        return value

    def compute(self) -> Tensor:
        """The value for each example, in `unit`. NaN before any example."""
        if self.estimator == "kl":
            return self._in_unit(self._total_rate() / self.count)
        try:
            for accumulator in self._accumulators():
                return self._in_unit(self._estimate(accumulator))
        except EstimatorError:
            if not self._in_forward:
                raise
        return torch.full((), math.nan, device=self.device)

    def reset(self) -> None:
        self.parts = []  # A new list, because a wrapper such as `Running` may hold the old one.
        super().reset()
        if not self._in_forward:
            self._seen = 0

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_synced and kwargs.get("should_sync", True) and self.distributed_available_fn():
            # An idle rank must send the same dtype, and every rank a tensor on its device.
            nothing = torch.empty(0, dtype=widest_float(self.device), device=self.device)
            self.parts = [in_widest_float(part, self.device) for part in self.parts] or [nothing]
        super().sync(*args, **kwargs)

    def _copy_state_dict(self) -> dict[str, Any]:
        # No part is ever changed in place, so none needs a copy.
        states = {name: getattr(self, name) for name in self._defaults}
        return {name: state.clone() if isinstance(state, Tensor) else list(state) for name, state in states.items()}

    def _add_rates(self, reading: Reading, charges: list[Charge]) -> None:
        self._follow(reading.logits)
        sums = [charge.kl().sum().to(self.device) for charge in charges]
        self.nats = self.nats + total(sums)
        examples = reading.examples()
        self.count = self.count + (examples.to(self.device) if isinstance(examples, Tensor) else examples)
        for charge, nats in zip(charges, sums, strict=True):
            if charge.call.prior_moves and charge.call.shape.numel():
                moments = Moments.of(Codes.of(charge.call.distribution(), charge.mask), None, full=False)
                layer = zlib.crc32(f"{charge.call.layer.name} {moments.means.shape}".encode()) % 2**24
                part = Accumulator(layer, moments.family, nats.to(moments.means.device), moments).pack()
                self.parts.append(in_widest_float(part, self.device))
        self._merge_parts()

    def _total_rate(self) -> Tensor:
        """A prior that follows the batches could hide what their order tells, if they are sorted by class, say.

        So a layer's rate counts for at least what the best single prior of its family would have charged.
        """
        nats = self.nats
        if self._in_forward:  # One batch has one prior.
            return nats
        for accumulator in self._accumulators():
            assert accumulator.moments is not None
            least = accumulator.moments.per_unit().sum() * accumulator.moments.examples[0]
            nats = nats + (least - accumulator.nats).clamp_min(0).to(nats)
        return nats

    def _add_codes(self, codes: Codes) -> None:
        if not codes.examples:
            return
        like = codes.fields[0]
        self._follow(like)
        accumulator = Accumulator(0, codes.family, like.new_zeros(()))
        if self.estimator in ("marginal", "covariance"):
            full = self.estimator == "covariance"
            folds = None if full else (self._seen + torch.arange(codes.examples, device="cpu")) % FOLDS
            accumulator = Accumulator(0, codes.family, accumulator.nats, Moments.of(codes, folds, full))
        else:
            accumulator = accumulator.with_sample(codes, hash((self.seed, process_rank(), self._seen)))
            if not len(accumulator.samples[0]):
                return
            pairwise.check_size(self.examples, (accumulator.samples[0].shape[1] - 2) // len(codes.fields))
        self._seen += codes.examples
        self.parts.append(accumulator.pack())
        self._merge_parts()

    def _merge_parts(self) -> None:
        if self._in_forward or len(self.parts) < 2:
            return
        if sum(map(len, self.parts[1:])) >= _NEWER_SHARE * len(self.parts[0]):
            # In place, because a MetricCollection may share this list.
            self.parts[:] = [accumulator.cut_to(self.examples).pack() for accumulator in self._accumulators()]

    def _accumulators(self) -> list[Accumulator]:
        parts = [self.parts] if isinstance(self.parts, Tensor) else self.parts
        return merge_by_layer([each for part in parts for each in Accumulator.unpack(part)], self.examples)

    def _estimate(self, accumulator: Accumulator) -> Tensor:
        if accumulator.moments is not None:
            moments = accumulator.moments.in_float64()
            return moments.covariance() if moments.full else moments.marginal_by_fold().sum() / moments.examples.sum()
        values = accumulator.sample(self.examples)[1]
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
