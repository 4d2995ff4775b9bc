"""The other axis of the information plane."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils import checks
from .._utils.precision import widen
from ..inference.meaning import Meaning
from ..rates import lookup
from .base import InformationMetric

_SUM_TOLERANCE = 0.02  # For a softmax in 16 bits.


class LabelInformation(InformationMetric):
    """A lower bound on I(U;Y), the information between the code and the label: H(Y) less the cross-entropy.

    Its ceiling is H(Y), and it is negative for a classifier that does worse than the class frequencies. The outputs
    must come from sampled codes: from training mode, or from within `mireg.sampling(model)`.

    The class axis is the one that the targets lack, and a single output stands for two classes. Outputs are read as
    logits, unless every one since the last `reset` is a probability. The bound holds under either reading.

    Args:
        num_classes: The number of classes.
        unit: "nats" or "bits".
        ignore_index: The target that marks padding.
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
    counts: Tensor

    def __init__(self, num_classes: int, *, unit: str = "nats", ignore_index: int = -100, **kwargs: Any) -> None:
        checks.count("num_classes", num_classes, least=2)
        super().__init__(unit, ("labels", ignore_index), **kwargs)
        self.ignore_index = ignore_index
        self.add_sum("losses", (2,))
        self.add_sum("not_probabilities", dtype=torch.long)
        self.add_sum("counts", (num_classes,), torch.long)

    def update(self, preds: Any, target: Tensor) -> None:
        """Add the model's output and the class indices for a batch."""
        reading = self._read(preds)
        if not all(call.sampled for call, _ in reading.charges):
            raise ValueError(
                "These logits come from the code's centre, which knows more about the label than the code does. "
                "Run the model within `with mireg.sampling(model):`."
            )
        output = widen(reading.logits.detach())
        self._follow(output)
        axis = self._class_axis(reading.logits, target)
        single = axis is None or output.shape[axis] == 1
        task = "binary" if single else "multiclass"
        labels = self._class_indices(target).flatten().to(output.device)
        losses = []
        for activation in None, "sigmoid" if single else "softmax":
            logits = Meaning(task, axis, activation).logits(output[None]).flatten(0, -2)
            losses.append(F.cross_entropy(logits, labels, ignore_index=self.ignore_index, reduction="sum"))
        self.losses = self.losses + torch.stack(losses)
        outside = ((output < 0) | (output > 1)).sum()
        unnormalized = 0 if single else ((output.sum(axis) - 1).abs() > _SUM_TOLERANCE).sum()
        self.not_probabilities = self.not_probabilities + outside + unnormalized
        labelled = labels != self.ignore_index
        self.counts = self.counts.index_add(0, labels * labelled, labelled.long())

    def compute(self) -> Tensor:
        """The bound for each label, in `unit`."""
        total = self.counts.sum()
        loss = torch.where(self.not_probabilities > 0, self.losses[0], self.losses[1])
        return self._in_unit(torch.special.entr(self.counts.to(loss) / total).sum() - loss / total)

    def _class_indices(self, target: Tensor) -> Tensor:
        if target.is_floating_point() and (target != target.round()).any():
            raise ValueError("LabelInformation takes class indices, and got soft targets. Pass the original labels.")
        return target.long()

    def _class_axis(self, output: Tensor, target: Tensor) -> int | None:
        classes = len(self.counts)
        if output.shape == target.shape and classes == 2:
            return None
        widths = (classes, 1) if classes == 2 else (classes,)
        axes = [
            axis
            for axis in range(1, output.ndim)
            if output.shape[axis] in widths and output.shape[:axis] + output.shape[axis + 1 :] == target.shape
        ]
        if len(axes) > 1 and (found := lookup.as_output(output)) is not None and output.is_contiguous():
            head = found.record.calls[-1].layer
            axes = [axis for axis in axes if axis == head.dim % output.ndim] if head.at_head else axes
        if len(axes) != 1:
            raise ValueError(
                f"Expected {classes} logits for each class index, on exactly one axis, got logits of shape "
                f"{tuple(output.shape)} and targets of shape {tuple(target.shape)}. Use one row for each label."
            )
        return axes[0]
