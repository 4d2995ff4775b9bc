"""Fit a temperature, and fold it into the head."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._utils import checks, loaders
from .._utils.loaders import IGNORE_INDEX, Batch, Unpack
from .._utils.modes import mode, own_random_stream
from .._utils.nested import logits_of
from ..attaching.detach import has_weights_of_its_own
from ..attaching.heads import CONVOLUTIONS, find_heads
from ..noisy_labels.errors import trained_loss
from ..rates.internals import uncompiled
from ..rates.tracker import tracker_of
from .meaning import Meaning, head_scores, meaning_of

#: The most logits that are kept: 1 GB.
MAX_LOGITS = 2**28
_LIMIT = 50.0  # Of the temperature and its inverse.
_SEARCH_STEPS = 24
_NOISE_SHARES = 31  # From none of the training labels' noise to one and a half times as much.
_MOST_NOISE = 1.5
# Wrong labels can explain all of an accurate model's errors, and then no temperature is too low for the likelihood.
# So its logarithm gets a normal prior with this deviation.
_SPREAD_WITH_NOISE = 0.4


def calibrate(
    model: nn.Module,
    loader: Iterable[Any],
    loss: nn.Module | None = None,
    *,
    task: str | None = None,
    ignore_index: int = IGNORE_INDEX,
    unpack: Unpack | None = None,
) -> float:
    """Fit a temperature to validation data, and divide the head's weights and bias by it.

    The model stays as fast and keeps its keys, so `detach`, checkpoints and export keep the result. Where that would
    not give the fitted probabilities, it raises and changes nothing.

    Args:
        model: A classifier, with or without bottlenecks. It runs in eval mode.
        loader: Gives labelled batches as for `measure`. The model must not have been trained on them.
        loss: A trained `NoisyLabelLoss`. The share of wrong validation labels is then fitted too, so that they do not
            flatten the probabilities. The default is the one that this model's penalty has trained with, if any.
        task: As for `predict`.
        ignore_index: The target that is left out.
        unpack: As for `measure`.

    Returns:
        The temperature. It is above 1 for a model that was too confident.

    Examples:
        >>> model, x = nn.Linear(4, 3), torch.randn(5000, 4)
        >>> y = torch.distributions.Categorical(logits=2 * model(x)).sample()
        >>> round(mireg.calibrate(model, [(x, y)]), 1)
        0.5
    """
    checks.module(model)
    heads = _foldable_heads(model)
    confusions = _trained_confusions(model) if loss is None else trained_loss(loss).confusions
    with mode(model, False), own_random_stream(model), torch.no_grad(), uncompiled(model):
        logits, targets, first, meaning = _collect(model, loaders.read(model, loader, unpack), task, ignore_index)
        temperature = math.exp(_minimize(partial(_objective, logits, targets, meaning, confusions)))
        _fold(model, heads, temperature, first, meaning)
    return temperature


def _foldable_heads(model: nn.Module) -> list[nn.Module]:
    heads = [model.get_submodule(name) for name in find_heads(model)]
    if not heads or not all(
        isinstance(each, (nn.Linear, *CONVOLUTIONS)) and has_weights_of_its_own(model, each) for each in heads
    ):
        raise ValueError(
            "A temperature is folded into a linear or convolutional head whose weights are not tied, parametrized, "
            "sharded or quantized, and this model has none. Calibrate before such a step, or scale the logits yourself."
        )
    return heads


def _trained_confusions(model: nn.Module) -> Tensor | None:
    trackers = filter(None, map(tracker_of, model.modules()))
    return next((each.confusions for each in trackers if each.confusions is not None), None)


def _collect(
    model: nn.Module, batches: Iterable[Batch], task: str | None, ignore_index: int
) -> tuple[Tensor, Tensor, Batch, Meaning]:
    """One row of logits for each target that counts, the first batch, and what the outputs mean."""
    rows: list[Tensor] = []
    targets: list[Tensor] = []
    size = 0
    for batch in batches:
        if not rows:
            with head_scores(model) as heads:
                output = logits_of(model(*batch.args, **batch.kwargs))
            first, meaning = batch, meaning_of(model, output, heads, task)
        else:
            output = logits_of(model(*batch.args, **batch.kwargs))
        logits, target = _labelled_rows(
            meaning.logits(output[None]).flatten(0, -2), batch.target, meaning, ignore_index
        )
        size += logits.numel()
        if size > MAX_LOGITS:
            raise ValueError(f"`calibrate` keeps at most {MAX_LOGITS:,} logits. Pass {len(rows)} batches or fewer.")
        rows.append(logits.clone())
        targets.append(target)
    return torch.cat(rows), torch.cat(targets), first, meaning


def _labelled_rows(logits: Tensor, target: Tensor | None, meaning: Meaning, ignore_index: int) -> tuple[Tensor, Tensor]:
    if meaning.task == "regression":
        raise ValueError("`calibrate` takes a classifier, and this model's task is regression.")
    if target is not None and meaning.task == "multilabel" and target.numel() == logits.numel():
        target = target if meaning.class_axis is None else target.movedim(meaning.class_axis, -1)
        return logits, target.reshape(logits.shape).to(logits)
    if target is None or target.numel() != len(logits) or (target != target.long()).any():
        raise ValueError(
            "The loader must give a class index for each prediction: as (inputs, targets), or as 'labels'."
        )
    labels = target.flatten().long().to(logits.device)
    counted = labels != ignore_index
    if ((labels[counted] < 0) | (labels[counted] >= logits.shape[1])).any():
        raise ValueError(
            f"Some targets are outside the {logits.shape[1]} classes. Pass `ignore_index=` for a void label."
        )
    return logits[counted], labels[counted]


def _objective(logits: Tensor, targets: Tensor, meaning: Meaning, confusions: Tensor | None, log_t: float) -> float:
    logits = logits / math.exp(log_t)
    if meaning.task == "multilabel":
        return F.binary_cross_entropy_with_logits(logits, targets).item()
    if confusions is None:
        return F.cross_entropy(logits, targets).item()
    probs = logits.softmax(1)
    right = probs.gather(1, targets[:, None])
    noisy = (probs * confusions.to(probs).T[targets]).sum(1, keepdim=True)
    shares = torch.linspace(0, _MOST_NOISE, _NOISE_SHARES, dtype=probs.dtype, device=probs.device)
    nll = -right.lerp(noisy, shares).clamp_min(torch.finfo(probs.dtype).tiny).log().mean(0).max().item()
    return nll + (log_t / _SPREAD_WITH_NOISE) ** 2 / (2 * max(len(targets), 1))


def _minimize(nll: Callable[[float], float]) -> float:
    """Golden-section search over the logarithm of the temperature."""
    ratio = (math.sqrt(5) - 1) / 2
    near, far = -math.log(_LIMIT), math.log(_LIMIT)
    best = near + ratio * (far - near)
    least = nll(best)
    for _ in range(_SEARCH_STEPS):  # `best` lies between the two, and `near` is the farther from it.
        trial = near + ratio * (best - near)
        if (value := nll(trial)) < least:
            far, best, least = best, trial, value
        else:
            near, far = far, trial
    if not least < min(nll(-math.log(_LIMIT)), nll(math.log(_LIMIT))):
        raise ValueError(
            "No temperature fits these examples: the model gets all of them right, or is no better than chance, or its "
            "outputs are not finite. Pass more validation data, on which it was not trained."
        )
    return best


def _fold(model: nn.Module, heads: list[nn.Module], temperature: float, batch: Batch, meaning: Meaning) -> None:
    def probs(temperature: float) -> Tensor:
        logits = meaning.logits(logits_of(model(*batch.args, **batch.kwargs))[None]) / temperature
        return logits.sigmoid() if meaning.task == "multilabel" else logits.softmax(-1)

    expected = probs(temperature)
    weights = [weight for head in heads for weight in head.parameters(recurse=False)]
    before = [weight.clone() for weight in weights]
    folded = False
    try:
        for weight in weights:
            weight.div_(temperature)
        coarse = weights[0].itemsize < torch.float32.itemsize or torch.is_autocast_enabled(weights[0].device.type)
        folded = torch.allclose(probs(1.0), expected, atol=0.05 if coarse else 5e-3)
    finally:
        for weight, old in zip(weights, [] if folded else before, strict=False):
            weight.copy_(old)
    if not folded:
        raise ValueError(
            "The model does more than a linear map behind its head, so a temperature cannot be folded into that. "
            f"Divide the logits by {temperature:.4g} yourself."
        )
