"""A cross-entropy through the label channel."""

import math

import torch
from torch import Tensor, nn

from .._utils import checks
from .._utils.loaders import IGNORE_INDEX
from .._utils.precision import no_autocast, widen
from ..rates import internals, lookup
from .channel import LabelChannel

#: The channel keeps six numbers for each pair of classes: 400 MB at this many.
MAX_CLASSES = 4096


class NoisyLabelLoss(nn.Module):
    """A cross-entropy for labels of which some are wrong: −log Σ p(class | x) · P(given label | class).

    That is the forward correction of [Patrini et al. (2017)](https://arxiv.org/abs/1609.03683). The second factor is
    estimated during the run, from the batches that are backpropagated, so evaluating changes nothing. It stays
    learnable only while the model does not memorize the wrong labels: use it with `deep=True` and `AutoBeta`.

    Args:
        num_classes: The number of classes, up to 4,096.
        ignore_index: The target that is left out.
        reduction: "mean", "sum" or "none".

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3), deep=True)
        >>> loss = mireg.NoisyLabelLoss(3)
        >>> criterion = mireg.InformationPenalty(loss, model, mireg.AutoBeta())
        >>> criterion(model(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
        >>> 0 < loss.error_rate < 1, loss.confusions.shape
        (True, torch.Size([3, 3]))
    """

    def __init__(self, num_classes: int, *, ignore_index: int = IGNORE_INDEX, reduction: str = "mean") -> None:
        super().__init__()
        checks.count("num_classes", num_classes, least=2)
        checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        if num_classes > MAX_CLASSES:
            raise ValueError(f"NoisyLabelLoss takes at most {MAX_CLASSES:,} classes. Use a cross-entropy for more.")
        self.num_classes = num_classes
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.channel = LabelChannel(num_classes)

    @property
    def confusions(self) -> Tensor:
        """The estimated probability of each given label, with a row for each true class."""
        return self.channel.confusions.clone()

    @property
    def error_rate(self) -> float:
        """The estimated share of wrong labels. It starts at 0.2."""
        return ((1 - self.channel.confusions.diagonal()) * self.channel.class_shares()).sum().item()

    def explained_share(self, training_loss: float) -> float:
        """How much of a training loss is due to wrong labels. None is, while the model has yet to learn anything."""
        return self.channel.skill().item() ** 2 * self.irreducible_loss() / max(training_loss, 1e-30)

    def irreducible_loss(self) -> float:
        """The mean loss of a model that knows every true class."""
        return (torch.special.entr(self.channel.confusions).sum(1) * self.channel.class_shares()).sum().item()

    def as_on_training_labels(self, validation_loss: float) -> float:
        """Only better labels can give less than the irreducible loss. This is about what the wrong ones would add."""
        irreducible = self.irreducible_loss()
        if validation_loss >= irreducible:
            return validation_loss
        least = -(self.channel.confusions.diagonal().log() * self.channel.class_shares()).sum().item()
        # Between a model that knows every class and one that knows nothing, which both kinds of label score alike.
        most = math.log(self.num_classes)
        return irreducible + (most - irreducible) * max(validation_loss - least, 0) / (most - least)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Take logits with the classes on the second axis, and class indices, as `nn.CrossEntropyLoss` does."""
        rows, labels, counted = self._as_rows(input, target)
        with no_autocast(rows):
            losses = -self._log_joint(rows, labels).logsumexp(1).where(counted, 0)
        if self.training and losses.requires_grad and not internals.transforming():
            self._learn_from(losses, input, (rows.detach(), labels, counted))
        if self.reduction == "none":
            return losses.view(target.shape)
        return losses.sum() if self.reduction == "sum" else losses.sum() / counted.sum()

    def true_classes(self, logits: Tensor, target: Tensor) -> Tensor:
        """The probability of each class, given the input and the label, with the classes last."""
        rows, labels, counted = self._as_rows(logits, target)
        return self._log_joint(rows, labels).softmax(1).where(counted[:, None], 0).view(*target.shape, -1)

    def _log_joint(self, rows: Tensor, labels: Tensor) -> Tensor:
        if self.channel.new.device != rows.device and not torch.compiler.is_compiling():
            self.channel.to(rows.device)
        return rows.log_softmax(1) + self.channel.confusions.T[labels].log()

    def _learn_from(self, losses: Tensor, logits: Tensor, batch: tuple[Tensor, Tensor, Tensor]) -> None:
        waiting = [batch]

        def learn(_: object = None) -> None:
            while waiting:  # Once, and the graph does not keep the batch.
                rows, labels, counted = waiting.pop()
                with no_autocast(rows):
                    self.channel.observe(rows.to(self.channel.new.dtype), labels, counted)

        if torch.compiler.is_compiling():
            return learn()
        nearest = next(lookup.calls_behind([logits]), None)
        if nearest is None or nearest.training:  # An attack in eval mode backpropagates test data.
            losses.register_hook(learn)

    def _as_rows(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One row of logits for each label, the labels with 0 for those that are ignored, and which are not."""
        if target.is_floating_point():
            raise TypeError(
                "NoisyLabelLoss takes class indices, and got floating-point targets. Use `target.long()`, and write "
                "mixup as a weighted sum of the losses for its two labels."
            )
        axis = min(1, logits.ndim - 1)
        if not logits.ndim or logits.shape != (*target.shape[:axis], self.num_classes, *target.shape[axis:]):
            raise ValueError(
                f"Expected logits of shape (batch, {self.num_classes}, ...) and targets of shape (batch, ...), got "
                f"{tuple(logits.shape)} and {tuple(target.shape)}. Two classes need two logits."
            )
        labels = target.flatten().long()
        counted = labels != self.ignore_index
        labels = labels * counted
        is_valid = (labels >= 0) & (labels < self.num_classes)
        if labels.is_cpu and internals.eager() and not is_valid.all():  # On another device, indexing reports it.
            raise ValueError(
                f"Targets are class indices from 0 to {self.num_classes - 1}, got {labels[~is_valid][0].item()}. "
                "Check `num_classes`, or pass that value as `ignore_index`."
            )
        rows = widen(logits).movedim(axis, -1).reshape(-1, self.num_classes)
        return rows, labels.where(is_valid, self.num_classes), counted

    def extra_repr(self) -> str:
        return str(self.num_classes)
