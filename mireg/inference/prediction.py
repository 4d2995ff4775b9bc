"""Predict by averaging over the noise."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._utils import checks
from .._utils.precision import widen
from ..rates.hosts import is_transformers_model
from ..rates.reading import RateError, read
from .draws import draw
from .meaning import TASKS, Meaning, head_scores, meaning_of
from .sampling import observing


@dataclass(frozen=True)
class Prediction:
    """Monte Carlo estimates for each example, in nats where they have a unit. For regression, the first three are None.

    Attributes:
        probs: The mean probabilities over the noise, with the classes last. A binary task has two classes, and a
            multi-label one has the probability of each label.
        entropy: The entropy of `probs`, summed over labels: all of the uncertainty.
        disagreement: The part of it that is due to the noise: `entropy` less the samples' mean entropy.
        rate: As from `mireg.rate`. None where that refuses.
        mean: The mean of the model's own output.
        std: Its standard deviation over the noise.

    Examples:
        >>> prediction = mireg.predict(mireg.attach(nn.Linear(4, 1)), torch.randn(5, 4), task="regression")
        >>> prediction.probs, prediction.mean.shape, prediction.std.shape
        (None, torch.Size([5, 1]), torch.Size([5, 1]))
    """

    probs: Tensor
    entropy: Tensor
    disagreement: Tensor
    rate: Tensor
    mean: Tensor
    std: Tensor


def predict(
    model: nn.Module,
    *inputs: Any,
    samples: int = 32,
    task: str | None = None,
    class_dim: int | None = None,
    **kwargs: Any,
) -> Prediction:
    """Average the prediction over `samples` draws of the noise, in eval mode and without gradients.

    That is the classifier of eq. 4 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642). What comes before the
    first bottleneck runs once. A final softmax or sigmoid is recognized, and not applied again.

    Args:
        model: A model with bottlenecks. Its mode is restored afterwards.
        *inputs: The model's arguments, or what a tokenizer returned.
        samples: The number of draws.
        task: "multiclass", "binary", "multilabel" or "regression". By default it is what the model's final activation,
            its penalty's loss or its transformers configuration says. If none does, the output is class logits.
        class_dim: The output's class axis, if the model's last layer does not show it.
        **kwargs: The model's keywords.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> mireg.predict(model, torch.randn(2, 4)).probs.sum(1)
        tensor([1.0000, 1.0000])
    """
    checks.count("samples", samples)
    if task is not None:
        checks.one_of("task", task, TASKS)
    only = inputs[0] if len(inputs) == 1 else None
    if isinstance(only, Mapping) and any(map(is_transformers_model, model.modules())):  # What a tokenizer returns.
        kwargs = {**only, **kwargs}
        inputs = ()
    sums: dict[str, Any] = {}
    with observing(model), head_scores(model) as heads:
        for draws in draw(model, inputs, kwargs, samples):
            if not sums:
                meaning = meaning_of(model, draws.as_returned, heads, task, class_dim)
                reference = widen(draws.first)  # Moments around it do not cancel, however large the mean is.
            terms = _terms(draws.stacked, reference, meaning)
            with suppress(RateError):  # The model folds frames into its batch, in an order that nothing declares.
                terms["rate"] = read(draws.first).rates() * len(draws.stacked)
            sums = {name: sums.get(name, 0) + term for name, term in terms.items()}
    means = {name: total / samples for name, total in sums.items()}
    variance = (means["square"] - means["shift"].square()).clamp_min(0) * (samples / max(samples - 1, 1))
    rate: Any = means.get("rate")
    probs: Any = means.get("probs")
    entropy: Any = None if probs is None else _entropy(probs, meaning)
    disagreement: Any = None if probs is None else (entropy - means["entropy"]).clamp_min(0)
    return Prediction(probs, entropy, disagreement, rate, reference + means["shift"], variance.sqrt())


def _terms(draws: Tensor, reference: Tensor, meaning: Meaning) -> dict[str, Tensor]:
    shifts = widen(draws) - reference
    terms = {"shift": shifts.sum(0), "square": shifts.square().sum(0)}
    if meaning.task != "regression":
        logits = meaning.logits(draws)
        probs = logits.sigmoid() if meaning.task == "multilabel" else logits.softmax(-1)
        terms.update(probs=probs.sum(0), entropy=_entropy(probs, meaning).sum(0))
    return terms


def _entropy(probs: Tensor, meaning: Meaning) -> Tensor:
    terms = torch.special.entr(probs)
    return (terms + torch.special.entr(1 - probs) if meaning.task == "multilabel" else terms).sum(-1)
