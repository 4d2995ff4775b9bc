"""The other axis of the information plane."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks
from ..formulas import entropy
from ..rates import Batch
from ..runtime import widen
from .base import InformationMetric


class LabelInformation(InformationMetric):
    """A lower bound on I(U;Y), the information between the code and the label: H(Y) less the cross-entropy.

    Its ceiling is H(Y), and it is negative for a classifier that does worse than the class frequencies. The logits
    must come from sampled codes: from training mode, or from within `mireg.sampling(model)`.

    Args:
        num_classes: The number of classes, which are on the logits' last axis.
        unit: "nats" or "bits".
        ignore_index: The target that marks padding.
        **kwargs: The settings of `torchmetrics.Metric`.
    """

    higher_is_better = True
    loss: Tensor
    counts: Tensor

    def __init__(self, num_classes: int, *, unit: str = "nats", ignore_index: int = -100, **kwargs: Any) -> None:
        checks.count("num_classes", num_classes, least=2)
        super().__init__(unit, ("labels", ignore_index), **kwargs)
        self.ignore_index = ignore_index
        self.add_state("loss", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("counts", torch.zeros(num_classes, dtype=torch.long), "sum")

    def update(self, preds: Any, target: Tensor) -> None:
        """Add the model's output and the class indices for a batch."""
        batch = Batch(preds)
        if not all(call.sampled for call, _ in batch.charges):
            raise ValueError(
                "These logits come from the code's centre, which knows more about the label than the code does. "
                "Run the model within `with mireg.sampling(model):`."
            )
        logits = widen(batch.logits.detach())
        if logits.shape != (*target.shape, len(self.counts)):
            raise ValueError(
                f"Expected {len(self.counts)} logits for each class index, got logits of shape "
                f"{tuple(logits.shape)} and targets of shape {tuple(target.shape)}."
            )
        self._follow(logits)
        target = target.flatten().long()
        self.loss.add_(F.cross_entropy(logits.flatten(0, -2), target, ignore_index=self.ignore_index, reduction="sum"))
        labelled = target != self.ignore_index
        self.counts.index_add_(0, target * labelled, labelled.long())

    def compute(self) -> Tensor:
        """The bound for each label, in `unit`."""
        total = self.counts.sum()
        return self._in_unit(entropy(self.counts.double() / total) - self.loss / total)
