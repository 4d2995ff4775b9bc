"""Rank the labels that are likely to be wrong."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.hub import tqdm
from torch.utils.data import BatchSampler, IterableDataset, SequentialSampler

from .._utils import checks, loaders
from .._utils.axes import class_axis
from .._utils.loaders import Unpack
from .._utils.modes import mode, own_random_stream
from .._utils.nested import logits_of
from .loss import NoisyLabelLoss


@dataclass(frozen=True)
class LabelErrors:
    """One entry for each example, in the loader's order and on the CPU. Tokens and pixels keep their axes.

    Attributes:
        probability: That the given label is wrong. It is 0 for an ignored one.
        given: That label.
        suggested: The likeliest true class. It is the given one unless another is likelier.

    Examples:
        >>> errors = mireg.LabelErrors(torch.tensor([0.1, 0.9, 0.6]), torch.tensor([0, 1, 1]), torch.tensor([0, 2, 0]))
        >>> errors.suspects().tolist()
        [1, 2]
    """

    probability: Tensor
    given: Tensor
    suggested: Tensor

    def suspects(self, threshold: float = 0.5) -> Tensor:
        """The flat indices of the labels whose probability is above `threshold`, the likeliest first."""
        probability, order = self.probability.flatten().sort(descending=True, stable=True)
        return order[probability > threshold]


def label_errors(
    model: nn.Module, loader: Iterable[Any], loss: nn.Module, *, unpack: Unpack | None = None, progress: bool = True
) -> LabelErrors:
    """For each example, the probability that its label is wrong, and the label to suggest. It takes one pass.

    Args:
        model: The trained model. It runs in eval mode, and is left as it was.
        loader: Gives labelled batches as for `measure`, in a fixed order. The training set is the usual one.
        loss: The `NoisyLabelLoss` that the model was trained with, or the criterion around it.
        unpack: As for `measure`.
        progress: Show a progress bar.

    Examples:
        >>> model, loss = nn.Linear(4, 3), mireg.NoisyLabelLoss(3)
        >>> x, y = torch.randn(8, 4), torch.randint(3, (8,))
        >>> loss(model(x), y).backward()
        >>> mireg.label_errors(model, [(x, y)], loss, progress=False).probability.shape
        torch.Size([8])
    """
    checks.module(model)
    noisy = trained_loss(loss)
    _check_order(loader)
    parts = []
    batches = len(loader) if isinstance(loader, Sized) and not _is_a_stream(loader) else None
    bar = tqdm(total=batches, unit="batch", disable=not progress)
    with bar, mode(model, False), own_random_stream(model), torch.no_grad():
        for args, kwargs, target in loaders.read(model, loader, unpack):
            if target is None:
                raise ValueError("The loader must give labels: as (inputs, targets) pairs, or under 'labels'.")
            parts.append(_errors_in(logits_of(model(*args, **kwargs)), target, noisy))
            bar.update(1)
    if len({part[0].shape[1:] for part in parts}) > 1:
        raise ValueError("The batches' labels differ in length. Pad them all to one, with the loss's `ignore_index`.")
    return LabelErrors(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def trained_loss(loss: nn.Module) -> NoisyLabelLoss:
    inner = getattr(loss, "criterion", loss)
    if not isinstance(inner, NoisyLabelLoss):
        raise TypeError(f"`loss` is the NoisyLabelLoss that the model was trained with, got {type(inner).__name__}.")
    if not inner.channel.batches:
        raise ValueError(
            "This NoisyLabelLoss has seen no training batch. Pass the trained one, or load its state dict."
        )
    return inner


def _errors_in(logits: Tensor, target: Tensor, loss: NoisyLabelLoss) -> tuple[Tensor, Tensor, Tensor]:
    target = target.to(logits.device)
    axis = class_axis(logits.shape, logits.stride(), target.shape, classes=loss.num_classes)
    probs = loss.true_classes(logits if axis is None else logits.movedim(axis, 1), target)
    given = target.long()
    ignored = given == loss.ignore_index
    suggested = given.where(ignored, probs.argmax(-1))
    # The sum of the others keeps its order where 1 less the label's own would round to 0.
    return probs.scatter(-1, (given * ~ignored)[..., None], 0).sum(-1).clamp_max(1), given, suggested


def _is_a_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def _check_order(loader: Any) -> None:
    batches = getattr(loader, "batch_sampler", None)
    if _is_a_stream(loader):
        fixed = getattr(loader, "num_workers", 0) < 2
    else:
        sampler = batches.sampler if type(batches) is BatchSampler else batches or getattr(loader, "sampler", ())
        fixed = isinstance(sampler, (SequentialSampler, list, tuple, range)) and getattr(loader, "in_order", True)
    if not fixed or getattr(batches, "drop_last", False):
        raise ValueError(
            "This loader shuffles, samples or drops examples, so the results could not be matched with them. "
            "Use `DataLoader(dataset, batch_size)`, without `shuffle`, a sampler or `drop_last`."
        )
