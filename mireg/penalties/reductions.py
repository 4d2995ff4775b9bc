"""Leave out the padding of the forwards behind a loss, and read how that loss is reduced."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.precision import widen
from ..rates import lookup
from ..rates.reading import Count, Forward, labelled_in, total
from .declared import Declared


class Reduction(NamedTuple):
    """How a loss was reduced.

    Attributes:
        terms: How many the loss has.
        predictions: How many of the forwards' count. A fixed β's nats are divided by this.
        summed: Whether the loss is not divided by its terms.
        shares: For an unreduced loss, 1 for each term that counts and 0 for the others.
        in_order: Whether those terms are the output's own, example by example.
    """

    terms: Count
    predictions: Count
    summed: bool = False
    shares: Tensor | None = None
    in_order: bool = False


class LossCall(NamedTuple):
    """One call of a wrapped loss, and the settings that it declared for it."""

    logits: Tensor
    target: Any
    loss: Tensor
    reduction: str
    ignore_index: int | None


def of_a_wrapped_loss(call: LossCall, declared: Declared, forwards: list[Forward], mask: Tensor | None) -> Reduction:
    logits, target, loss, reduction, ignore_index = call
    labelled = labelled_in(logits, target, ignore_index, 1 if declared.elementwise is False else None)
    needs_rows = labelled is not None or loss.ndim > 0
    is_the_output = needs_rows and len(forwards) == 1 and lookup.tag_of(logits) is forwards[0].tag
    if is_the_output and labelled is not None:
        forwards[0].keep_labelled(labelled)
    if mask is not None:
        for forward in forwards:
            forward.keep(mask, optional=declared.takes_mask)
    terms = declared.terms(logits, reduction)
    counts = [_predictions(forward, call, declared, terms) * forward.kept_share() for forward in forwards]
    predictions = total(counts or logits.shape[:1] or [1])
    if loss.ndim:
        shares = _shares(widen(loss.detach()), target, ignore_index)
        in_order = is_the_output and logits.stride(0) == max(logits.stride())
        return Reduction(shares.sum(), predictions, True, shares, in_order)
    if labelled is not None:
        return Reduction(labelled.sum(), predictions, reduction == "sum")
    return Reduction(predictions if terms is None else terms, predictions, reduction == "sum")


def of_an_own_loss(forwards: list[Forward], mask: Tensor | None, count: Count | None) -> Reduction:
    """A mean over the labels that a transformers model was given, or else over the predictions."""
    counts = []
    for forward in forwards:
        labels = next(filter(None, (call.host_labels for call, _ in reversed(forward.calls))), None)
        if labels is not None and labels[0] is not None and forward.tag.shape[:-1] in (labels[0].shape, ()):
            forward.keep_labelled(labels[0])
        if mask is not None:
            forward.keep(mask)
        counts.append(forward.predictions() * forward.kept_share() if labels is None or mask is not None else labels[1])
    count = total(counts or [1]) if count is None else count
    return Reduction(count, count)


def _predictions(forward: Forward, call: LossCall, declared: Declared, terms: int | None) -> int:
    """One of torch's losses has its own count of the whole output. What was done to the logits changes nothing."""
    shape = forward.tag.shape
    if terms is not None and call.logits.numel() == shape.numel():
        return terms
    if shape and declared.elementwise and call.reduction != "batchmean":
        return shape.numel()
    return forward.predictions()


def _shares(loss: Tensor, target: Any, ignore_index: int | None) -> Tensor:
    is_indices = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == loss.shape
    return (
        (target.long() != ignore_index).to(loss) if is_indices and ignore_index is not None else torch.ones_like(loss)
    )
