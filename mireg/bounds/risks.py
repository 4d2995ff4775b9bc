"""The terms of the variational-classifiers paper that are measured on a model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..loaders import Unpack, read
from ..metrics.pairwise import Kernel, check_size
from ..metrics.posteriors import Posteriors, only_charges
from ..prediction import draw_logits, observing
from ..rates import Batch


def risk(model: nn.Module, loader: Iterable[Any], *, samples: int = 32, unpack: Unpack | None = None) -> float:
    """The cross-entropy averaged over the noise (eq. 6) and over the labels of `loader`. See `mireg.measure`."""
    total = count = 0.0
    with observing(model):
        for losses, target, _ in _losses(model, loader, samples, unpack):
            total += losses.mean(0).sum().item()
            count += (target != -100).sum().item()
    return total / count


def generalization_gap(
    model: nn.Module,
    train_loader: Iterable[Any],
    test_loader: Iterable[Any],
    *,
    samples: int = 32,
    unpack: Unpack | None = None,
) -> float:
    """The risk on held-out data less the risk on the training set (eq. 10)."""
    train, test = (risk(model, loader, samples=samples, unpack=unpack) for loader in (train_loader, test_loader))
    return test - train


def decoder_efficiency(
    model: nn.Module, loader: Iterable[Any], *, samples: int = 8, examples: int = 4096, unpack: Unpack | None = None
) -> float:
    """An estimate of E[T²] (eq. 41): the mean squared excess of the model's loss over the induced decoder's.

    The induced decoder of eq. 13 is built from the other examples among the first `examples` of `loader`.
    The model has one bottleneck, and one label for each example.
    """
    checks.count("samples", samples, least=2)
    rows = []
    with observing(model):
        for losses, target, batch in _losses(model, loader, samples, unpack):
            values = Posteriors.charged(only_charges(batch)[0]).by_example()
            check_size(examples, values.shape[2])
            if target.ndim != 1 or (target < 0).any():
                raise ValueError("The induced decoder needs exactly one class index for each example.")
            rows.append((losses.T, target, values))
            if sum(len(row[1]) for row in rows) >= examples:
                break
    losses, labels, values = (torch.cat(column)[:examples] for column in zip(*rows, strict=True))
    excess = losses - torch.stack([Kernel(values, seed).induced_loss(labels) for seed in range(samples)], 1)
    # The square of a noisy mean is too high by the variance of that mean.
    return max((excess.mean(1).square() - excess.var(1) / samples).mean().item(), 0.0)


def _losses(
    model: nn.Module, loader: Iterable[Any], samples: int, unpack: Unpack | None
) -> Iterator[tuple[Tensor, Tensor, Batch]]:
    """For each batch: the loss of every draw, the targets, and the bottleneck calls."""
    checks.count("samples", samples)
    for args, kwargs, target in read(model, loader, unpack):
        if target is None or target.is_floating_point():
            raise ValueError("The loader must give class indices: as (inputs, targets) pairs, or under 'labels'.")
        draws = list(draw_logits(model, args, kwargs, samples))
        logits = torch.cat([logits for logits, _ in draws]).movedim(-1, 1)
        yield (
            F.cross_entropy(logits, target.long().expand(samples, *target.shape), reduction="none"),
            target,
            draws[0][1],
        )
