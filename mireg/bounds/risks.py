"""The terms of the variational-classifiers paper that are measured on a model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._utils import checks
from .._utils.loaders import IGNORE_INDEX, Unpack, read
from .._utils.precision import in_float64
from ..estimators import pairwise
from ..estimators.codes import Codes, only_call
from ..estimators.kernels import kernel_for
from ..inference.draws import draw
from ..inference.meaning import head_scores, meaning_of
from ..inference.sampling import observing
from ..rates import reading


def risk(model: nn.Module, loader: Iterable[Any], *, samples: int = 32, unpack: Unpack | None = None) -> float:
    """The cross-entropy, averaged over the noise and over the labels of `loader`, which is as for `mireg.measure`.

    This is eq. 6 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> data = [(torch.randn(100, 4), torch.randint(3, (100,)))]
        >>> bounds.risk(model, data) > 1
        True
    """
    total = count = 0.0
    with observing(model):
        for losses, target, _ in _losses(model, loader, samples, unpack):
            total += losses.mean(0).sum().item()
            count += (target != IGNORE_INDEX).sum().item()
    return total / count


def generalization_gap(
    model: nn.Module,
    train_loader: Iterable[Any],
    test_loader: Iterable[Any],
    *,
    samples: int = 32,
    unpack: Unpack | None = None,
) -> float:
    """The risk on held-out data less the risk on the training set.

    This is eq. 10 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> data = [(torch.randn(100, 4), torch.randint(3, (100,)))]
        >>> abs(bounds.generalization_gap(model, data, data)) < 0.05
        True
    """
    train, test = (risk(model, loader, samples=samples, unpack=unpack) for loader in (train_loader, test_loader))
    return test - train


def decoder_efficiency(
    model: nn.Module, loader: Iterable[Any], *, samples: int = 8, examples: int = 4096, unpack: Unpack | None = None
) -> float:
    """An estimate of E[T²]: the mean squared excess of the model's loss over the induced decoder's.

    That is eq. 41 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).
    The induced decoder of its eq. 13 is built from the other examples among the first `examples` of `loader`.
    The model has one bottleneck, and one label for each example.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> data = [(torch.randn(100, 4), torch.randint(3, (100,)))]
        >>> bounds.decoder_efficiency(model, data) >= 0
        True
    """
    checks.count("samples", samples, least=2)
    rows = []
    with observing(model):
        for losses, target, output in _losses(model, loader, samples, unpack):
            codes = Codes.of_a_call(only_call(reading.read(output).calls), len(target))
            values = in_float64(codes.by_example())
            pairwise.check_size(examples, values.shape[2])
            if target.ndim != 1 or (target < 0).any():
                raise ValueError("The induced decoder needs exactly one class index for each example.")
            rows.append((in_float64(losses.T), target.to(values.device).long(), values))
            if sum(len(row[1]) for row in rows) >= examples:
                break
    losses, labels, values = (torch.cat(column)[:examples] for column in zip(*rows, strict=True))
    induced = [pairwise.induced_loss(kernel_for(codes.family, values, seed), labels) for seed in range(samples)]
    excess = losses - torch.stack(induced, 1)
    # The square of a noisy mean is too high by the variance of that mean.
    return max((excess.mean(1).square() - excess.var(1) / samples).mean().item(), 0.0)


def _losses(
    model: nn.Module, loader: Iterable[Any], samples: int, unpack: Unpack | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each batch: the loss of every draw, the targets, and an output that carries the rate."""
    checks.count("samples", samples)
    for args, kwargs, target in read(model, loader, unpack):
        if target is None or target.is_floating_point():
            raise ValueError("The loader must give class indices: as (inputs, targets) pairs, or under 'labels'.")
        with head_scores(model) as heads:
            draws = list(draw(model, args, kwargs, samples))
        meaning = meaning_of(model, draws[0].as_returned, heads)
        if meaning.task not in ("multiclass", "binary"):
            raise ValueError(f"The risk is a cross-entropy over classes, and this model's task is {meaning.task}.")
        logits = meaning.logits(torch.cat([each.stacked for each in draws])).movedim(-1, 1)
        target = target.to(logits.device)
        losses = F.cross_entropy(logits, target.long().expand(samples, *target.shape), reduction="none")
        yield losses, target, draws[0].first
