"""Estimate how true classes turn into given labels, from the training batches alone.

A model can explain wrong labels by being unsure, so only what it is sure of shows the noise. The channel has two steps:

- **Confused pairs.** Between classes that only look alike, the surer half of a class's predictions meets the other
  label far less often than the rest does. Label noise is as common in both halves.
- **Uniform errors.** They put a floor under the probability of every label. Its height is fitted by likelihood,
  together with a temperature, so that a model that is not yet confident does not hide it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils.ranks import average_over_ranks
from .._utils.state import Stateful

_SHARPNESSES = 0.5, 0.7, 1.0, 1.3, 1.7, 2.2, 3.0, 4.0, 6.0  # Inverse temperatures.
_RATES = 1e-4, 0.005, 0.01, *(step / 50 for step in range(1, 40))
_MOST_OF_CHANCE = 0.85  # The highest error rate, as a share of that of random labels.
_FIRST_RATE = 0.2
_FIRST_RATE_WEIGHT = 30.0
# The likelihood is nearly flat where the model can absorb the noise. In nats for each example and unit of error rate,
# this tips it towards a confident model.
_PREFERENCE_FOR_NOISE = 0.065
_SKILLED_FROM = 0.15  # The share of a guess's loss that the model saves.

# In examples.
_RATE_MEMORY = 3000
_PAIR_MEMORY = 600  # For each class.
_MARGIN_MEMORY = 30  # For each class.
_MOST_ROWS = 4096  # Of a batch of pixels or tokens.
_MOST_FORGOTTEN = 0.2  # At one update.
_CLASSES_FOR_A_DELAY = 64  # The matrix is rebuilt one batch later for each this many classes.

_EXTRAPOLATION = 0.75  # How far a fall of a label's share with confidence is continued.
_OTHER_ERRORS = 1.25  # The weight of a class's other errors against a pair.
_MEMORIZED = 0.4  # The part of that fall which is put down to memorized labels, once a pair is evident.
_SIGNIFICANCE = 2.5  # In standard errors.
# People's errors are uneven. So where there are uniform ones, a pair needs less evidence for this many times more.
_UNEVENNESS = 3.0
_LENIENT_EXTRAPOLATION = 0.33
_LENIENT_SIGNIFICANCE = 0.5
_LEARNT_SHARE = 1 / 3  # A class is learnt once it is predicted for this share of its labels.
_MOST_CONFUSED = 0.48  # Of a class. Beyond a half, the classes would swap their names.
_MOST_FOR_A_PAIR = 0.45


class LabelChannel(Stateful):
    """Its sums fade, and each has a part for the batches since the matrix was last rebuilt."""

    confusions: Tensor  # P(given label | true class), with a row for each true class.
    pairs: Tensor  # Its first step.
    frequencies: Tensor  # Of the true classes.
    likelihoods: Tensor  # For each temperature and uniform error rate.
    counts: Tensor  # Of the less sure and the surer half, by predicted class and by label.
    margins: Tensor  # For each predicted class: a count, and the sum of its lead over the runner-up.
    new: Tensor
    batches: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self._every = 1 + classes // _CLASSES_FOR_A_DELAY
        self._waiting = 0
        rates = [rate for rate in _RATES if rate < _MOST_OF_CHANCE * (1 - 1 / classes)]
        self._grid = [torch.tensor(each, dtype=torch.float32, device="cpu") for each in (_SHARPNESSES, rates)]
        self._shapes = {
            "frequencies": (classes,),
            "likelihoods": (len(_SHARPNESSES), len(rates)),
            "counts": (2, classes, classes),
            "margins": (2, classes),
        }
        for name, shape in self._shapes.items():
            self.add_state(name, torch.zeros(shape, device="cpu"))
        self.add_state("new", torch.zeros(sum(getattr(self, name).numel() for name in self._shapes), device="cpu"))
        self.add_state("batches", 0)
        self.add_state("pairs", torch.eye(classes, device="cpu"))
        self.add_state("confusions", self._with_uniform_errors(self.pairs, _FIRST_RATE))

    def class_shares(self) -> Tensor:
        return (self.frequencies + 1) / (self.frequencies + 1).sum()

    def skill(self) -> Tensor:
        """0 for a model that guesses, and 1 once it has learnt enough for its errors to say something of the labels."""
        best_loss = -self.likelihoods.max() / self.frequencies.sum().clamp_min(1)
        return ((1 - best_loss / math.log(self.classes)) / _SKILLED_FROM).clamp(0, 1)

    @torch.no_grad()
    def observe(self, logits: Tensor, labels: Tensor, counted: Tensor) -> None:
        """Take a batch of rows, and the labels of which are `counted`."""
        step = 1 + len(labels) // _MOST_ROWS
        logits, labels = logits[::step], labels[::step]
        weights = (counted[::step] & logits.amax(1).isfinite()).to(logits.dtype)
        logits = logits.nan_to_num(0, 0, torch.finfo(torch.float16).min)
        new = self._parts_of_new()
        sharpnesses, rates = self._grid
        probs = (logits * sharpnesses[:, None, None]).softmax(2)
        of_the_label = (probs * self.pairs.T[labels]).sum(2)[:, None]
        with_errors = of_the_label.lerp((1 - of_the_label) / (self.classes - 1), rates[:, None])
        new["likelihoods"] += (with_errors.log() * weights).sum(2)
        new["frequencies"] += (probs[_SHARPNESSES.index(1.0)] * weights[:, None]).sum(0)
        best, classes = logits.topk(2)
        predicted, margin = classes[:, 0], best[:, 0] - best[:, 1]
        new["margins"].index_add_(1, predicted, torch.stack([weights, margin * weights]))
        seen, total = (self.margins + new["margins"])[:, predicted]
        surer = (margin * seen > total).long()
        new["counts"].view(-1).index_add_(0, (surer * self.classes + predicted) * self.classes + labels, weights)
        self.batches.add_(1)
        if torch.compiler.is_compiling():
            return self._rebuild()
        self._waiting = (self._waiting + 1) % self._every
        if not self._waiting:
            self._rebuild()

    def _parts_of_new(self) -> dict[str, Tensor]:
        parts = self.new.split_with_sizes([getattr(self, name).numel() for name in self._shapes])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def _rebuild(self) -> None:
        average_over_ranks([self.new])
        new = self._parts_of_new()
        examples = new["frequencies"].sum()
        memories = _RATE_MEMORY, _RATE_MEMORY, _PAIR_MEMORY * self.classes, _MARGIN_MEMORY * self.classes
        for (name, part), memory in zip(new.items(), memories, strict=True):
            getattr(self, name).mul_(1 - (examples / memory).clamp_max(_MOST_FORGOTTEN)).add_(part)
        self.new.zero_()
        rates = self._grid[1]
        preference = _PREFERENCE_FOR_NOISE * self.skill() * self.frequencies.sum()
        log_posterior = self.likelihoods + preference * rates - _FIRST_RATE_WEIGHT * (rates - _FIRST_RATE).square()
        rate = (log_posterior.flatten().softmax(0).view_as(log_posterior) * rates).sum()
        self.pairs.copy_(self._confused_pairs(rate))
        self.confusions.copy_(self._with_uniform_errors(self.pairs, rate))

    def _confused_pairs(self, rate: Tensor) -> Tensor:
        sizes = self.counts.sum(2, keepdim=True) + 1
        unsure, sure = self.counts / sizes
        uniform = rate / (self.classes - 1)
        excess, fall = sure - uniform, (unsure - sure).relu()
        error = ((sure * (1 - sure) + uniform) / sizes[1]).sqrt()
        wrong = excess.relu().fill_diagonal_(0)
        elsewhere = wrong.sum(1, keepdim=True) - wrong  # A weak model errs in many directions at once.
        when_certain = excess - _EXTRAPOLATION * fall - _OTHER_ERRORS * elsewhere
        evident = (
            (excess + _MEMORIZED * fall) * (3 * (when_certain / error - _SIGNIFICANCE)).sigmoid() * (when_certain > 0)
        )
        likely = (
            (excess - _LENIENT_EXTRAPOLATION * fall - _LENIENT_SIGNIFICANCE * error)
            .relu()
            .minimum(_UNEVENNESS * uniform)
        )
        # The labels of a class that is not learnt yet would pass for noise, and it never would be.
        both_halves = self.counts.sum(0)
        learnt = (both_halves.diagonal() > _LEARNT_SHARE * both_halves.sum(0)) & (sure.diagonal() >= sure.amax(1))
        shares = evident.maximum(likely) / (1 - rate - uniform) * (learnt & learnt[:, None])
        shares = shares.clamp_max(_MOST_FOR_A_PAIR).fill_diagonal_(0)
        shares = shares * (_MOST_CONFUSED / shares.sum(1, keepdim=True).clamp_min(_MOST_CONFUSED))
        return shares + (1 - shares.sum(1)).diag()

    def _with_uniform_errors(self, pairs: Tensor, rate: Tensor | float) -> Tensor:
        return pairs + rate * ((1 - pairs) / (self.classes - 1) - pairs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        with torch.inference_mode(False):
            self._grid = [each.to(self.new) for each in self._grid]
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._waiting = round(self.batches.item()) % self._every
