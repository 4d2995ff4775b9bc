"""The other axis of the information plane."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils import checks
from .._utils.axes import class_axis
from .._utils.nested import logits_of
from .._utils.precision import in_float64, widen
from ..estimators.accumulator import Accumulator
from ..estimators.codes import Codes, EstimatorError, Family, only_call
from ..estimators.decoder import cross_fitted_loss
from ..estimators.sample import Sample
from ..inference.meaning import SUM_TOLERANCE, Meaning
from ..rates.reading import Forward, RateError
from .base import InformationMetric

#: The most positions × classes that are counted.
MAX_COUNTS = 2**26
_MOST_FEATURES = 1024  # A map is pooled to no more than this, unless it has more channels.
_LEAST_EXAMPLES = 16


def by_example(values: Tensor, forward: Forward) -> Tensor:
    """From one row for each prediction to the shape (examples, positions, ...)."""
    positions = len(values) // max(forward.size, 1)
    if forward.calls[-1].call.batch_axis == 1 and forward.tag.shape[0] != forward.size:
        return values.unflatten(0, (positions, forward.size)).transpose(0, 1)
    return values.unflatten(0, (forward.size, positions))


def count_by_position(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """How often each class is the label at each position, of shape (positions, classes)."""
    if target.shape[1] * classes > MAX_COUNTS:
        raise ValueError(f"Labels are counted for at most {MAX_COUNTS:,} positions × classes. Use shorter inputs.")
    labelled = target != ignore_index
    return target.new_zeros(target.shape[1], classes).scatter_add_(1, (target * labelled).T, labelled.T.long())


def add_counts(first: Tensor, second: Tensor) -> Tensor:
    """Either may have fewer positions."""
    shorter, longer = sorted([first, second], key=len)
    return longer + F.pad(shorter, (0, 0, 0, len(longer) - len(shorter)))


def entropy_given_position(counts: Tensor) -> Tensor:
    """A model can know a label's position without the code. The estimate errs low, as a lower bound needs."""
    at_each = counts.sum(1, keepdim=True)
    return -torch.xlogy(counts, counts / at_each.clamp_min(1)).sum() / counts.sum()


class LabelInformation(InformationMetric):
    """A lower bound on I(U;Y), the information between the code and the label: H(Y) less the cross-entropy.

    Its ceiling is H(Y), given the position of a token or a pixel. It is negative for a classifier that does worse than
    the class frequencies. The outputs must come from sampled codes: from training mode, or from within
    `mireg.sampling(model)`.

    The class axis is the one that the targets lack, and a single output stands for two classes. Outputs are read as
    logits, unless every one since the last `reset` is a probability. The bound holds under either reading.

    With `layer=`, the decoder is not the rest of the model. It is a linear one, which is fitted to that layer's sampled
    codes and scored on other examples. That bounds I(U;Y) there from below, whatever path goes around the layer. It is
    loose where the classes are not linearly separable, and maps and tokens are pooled first.

    Args:
        num_classes: The number of classes.
        layer: The name of one bottleneck, or a dotted part of it. It needs one label for each example.
        unit: "nats" or "bits".
        ignore_index: The target that marks padding.
        examples: The size of the uniform sample that `layer=` keeps.
        seed: Seeds that sample and its noise.
        **kwargs: The settings of `torchmetrics.Metric`.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> information = mireg.LabelInformation(num_classes=3)
        >>> bool(information(model(torch.randn(100, 4)), torch.randint(3, (100,))) < math.log(3))
        True
    """

    higher_is_better = True
    losses: Tensor  # If the outputs are logits, and if they are probabilities.
    not_probabilities: Tensor
    counts: Any  # Rows of a position and its count of each class. While the ranks are synced, one flat tensor.

    def __init__(
        self,
        num_classes: int,
        *,
        layer: str | None = None,
        unit: str = "nats",
        ignore_index: int = -100,
        examples: int = 4096,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        checks.count("num_classes", num_classes, least=2)
        super().__init__(unit, layer, examples, seed, **kwargs)
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        self.add_sum("losses", (2,))
        self.add_sum("not_probabilities", dtype=torch.long)
        self.add_state("counts", [], "cat")

    def update(self, preds: Any, target: Tensor) -> None:
        """Add the model's output and the class indices for a batch."""
        logits = logits_of(preds)
        forward, is_the_output = self._forward_behind(logits)
        if not all(call.sampled for call, _ in forward.calls):
            raise ValueError(
                "These logits come from the code's centre, which knows more about the label than the code does. "
                "Run the model within `with mireg.sampling(model):`."
            )
        self._follow(logits)
        target = self._class_indices(target).to(logits.device)
        if self.layer is None:
            return self._add_logits(widen(logits.detach()), target, forward)
        if not is_the_output:
            raise RateError("With `layer=`, each code has to line up with its label. Pass the model's own output.")
        self._add_codes(forward, target)

    def compute(self) -> Tensor:
        """The bound for each label, in `unit`."""
        if self.layer is not None:
            return self._in_unit(self._decoded())
        counts = self._counts().to(self.losses)
        loss = torch.where(self.not_probabilities > 0, self.losses[0], self.losses[1])
        return self._in_unit(entropy_given_position(counts) - loss / counts.sum())

    def reset(self) -> None:
        self.counts = []
        super().reset()

    def sync(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_synced:  # An idle rank must send a tensor of the same kind.
            self.counts = [self._as_rows(self._counts())]
        super().sync(*args, **kwargs)

    def _add_logits(self, output: Tensor, target: Tensor, forward: Forward) -> None:
        axis = self._class_axis(output, target, forward)
        single = axis is None or output.shape[axis] == 1
        task = "binary" if single else "multiclass"
        losses = []
        for activation in None, "sigmoid" if single else "softmax":
            logits = Meaning(task, axis, activation).logits(output[None]).flatten(0, -2)
            losses.append(F.cross_entropy(logits, target.flatten(), ignore_index=self.ignore_index, reduction="sum"))
        self.losses = self.losses + torch.stack(losses)
        outside = ((output < 0) | (output > 1)).sum()
        unnormalized = 0 if single else ((output.sum(axis) - 1).abs() > SUM_TOLERANCE).sum()
        self.not_probabilities = self.not_probabilities + outside + unnormalized
        counts = count_by_position(by_example(target.flatten(), forward), self.num_classes, self.ignore_index)
        self.counts = [self._as_rows(add_counts(self._counts(), counts))]

    def _counts(self) -> Tensor:
        parts = [self.counts] if isinstance(self.counts, Tensor) else self.counts
        width = 1 + self.num_classes
        counts = torch.zeros(
            max([len(part) // width for part in parts], default=0), width - 1, dtype=torch.long, device=self.device
        )
        for rows in (part.view(-1, width).to(self.device) for part in parts):
            counts.index_add_(0, rows[:, 0], rows[:, 1:])
        return counts

    def _as_rows(self, counts: Tensor) -> Tensor:
        return torch.cat([torch.arange(len(counts), device=counts.device)[:, None], counts], 1).flatten()

    def _add_codes(self, forward: Forward, target: Tensor) -> None:
        if target.numel() != forward.size:
            raise ValueError(
                f"With `layer=`, each of the {forward.size} examples needs one label, got {tuple(target.shape)}. "
                "Leave it out for tokens and pixels."
            )
        if not forward.size:
            return
        masked = only_call(self._chosen(forward))
        codes = Codes.of_a_call(masked, forward.size)
        drawn = codes.draw(self._next_seed() % 2**63)
        if len(masked.call.shape) == 3 and masked.mask is None:
            side = max(int(math.sqrt(_MOST_FEATURES / codes.units)), 1)
            maps = drawn.mT.reshape(forward.size, codes.units, *masked.call.shape[1:])
            features = F.adaptive_avg_pool2d(maps, side).flatten(1)
        elif codes.mask is None:
            features = drawn.mean(1)
        else:
            features = drawn.where(codes.mask[..., None], 0).sum(1) / codes.mask.sum(1, keepdim=True).clamp_min(1)
        sample = Sample.of(features, self._next_seed(), target.flatten())
        self._add(Accumulator(Family.NORMAL, None, sample), forward.size)

    def _decoded(self) -> Tensor:
        accumulator = self._accumulator()
        labels, codes = accumulator.sample.rows(self.examples) if accumulator else (self.losses[:0], self.losses[:0])
        labelled = labels != self.ignore_index
        if labelled.sum() < _LEAST_EXAMPLES:
            if accumulator and not self._in_forward:
                raise EstimatorError(f"A decoder for `layer=` needs at least {_LEAST_EXAMPLES} labelled examples.")
            return self.losses.new_full((), math.nan)
        codes = in_float64(codes[labelled])
        labels = labels[labelled].to(codes.device)
        entropy = entropy_given_position(labels.bincount()[None].to(codes))
        return entropy - cross_fitted_loss(codes, labels, self.num_classes)

    def _class_indices(self, target: Tensor) -> Tensor:
        if target.is_floating_point() and (target != target.round()).any():
            raise ValueError("LabelInformation takes class indices, and got soft targets. Pass the original labels.")
        return target.long()

    def _class_axis(self, output: Tensor, target: Tensor, forward: Forward) -> int | None:
        classes_last = forward.calls[-1].call.layer.dim == -1
        axis = class_axis(output.shape, output.stride(), target.shape, classes_last)
        classes = 1 if axis is None else output.shape[axis]
        if max(classes, 2) != self.num_classes or output.numel() != classes * target.numel():
            raise ValueError(
                f"Expected {self.num_classes} logits for each class index, got logits of shape "
                f"{tuple(output.shape)} and targets of shape {tuple(target.shape)}. Use one row for each label."
            )
        return axis
