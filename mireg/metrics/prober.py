"""Fit the noise at one site to a trained model, and score it on other examples."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._utils.nested import logits_of
from ..inference.meaning import Meaning
from ..inference.replay import Prefix, Replayer
from ..layers import GaussianBottleneck
from ..rates.reading import MaskedCall, read
from .curve import TOLERANCE, Curve
from .layers import LayerMeasurement
from .repeats import Repeats, identities_of

# The default prices, times the number of scalars at the site. The first usually costs almost no accuracy.
STRENGTHS = 0.1, 0.4, 1.6, 6.4, 25.0, 100.0
_MAX_PRICE = 0.5  # At a price of 1, passing nothing is as good as passing the label.
_WIDENING = 8.0  # If it does, the lowest price is divided by this,
_MOST_WIDENINGS = 6  # up to this many times.
_RISK = 0.05
_LEARNING_RATE = 0.05
_PAIRWISE_EXAMPLES = 4096


class Remembered(NamedTuple):
    """One batch, with the clean model's prediction. `counted` says which targets are not ignored."""

    logits: Tensor
    target: Tensor
    counted: Tensor
    hashes: Tensor
    held_out: Tensor


class Prober:
    def __init__(self, layer: GaussianBottleneck, replayer: Replayer, seed: int) -> None:
        self.layer = layer
        self.replayer = replayer
        self.seed = seed
        self.limit = 0  # Of the bytes that a prefix keeps.
        self.batches: list[tuple[Prefix, Remembered]] = []
        self.meaning = Meaning("multiclass", 1, None)

    def curve(self, site: str, prices: list[float] | None, steps: int, count_step: Callable[[int], Any]) -> Curve:
        clean = self._accuracy([decide(batch.logits, self.meaning) for _, batch in self.batches])
        points: dict[float, tuple[float, float, Tensor]] = {}
        quietest: dict[str, Tensor] = {}
        for price in prices or self._default_prices():
            self._fit(price, steps if points else 2 * steps, count_step)
            quietest = quietest or deepcopy(self.layer.state_dict())
            points[price] = self._evaluate()
        self.layer.load_state_dict(quietest)
        for _ in range(0 if prices else _MOST_WIDENINGS):
            if any(accuracy >= clean - TOLERANCE for _, accuracy, _ in points.values()):
                break
            price = min(points) / _WIDENING
            self._fit(price, steps, lambda _: None)
            points[price] = self._evaluate()
        information, accuracy, maps = zip(*(points[price] for price in sorted(points)), strict=True)
        return Curve(site, sorted(points), list(information), list(accuracy), clean, torch.stack(maps))

    def _default_prices(self) -> list[float]:
        prefix, batch = self.batches[0]
        scalars = int(self._run(prefix)[1].positions()) * self.layer.out_features / len(batch.hashes)
        highest = min(STRENGTHS[-1] / scalars, _MAX_PRICE)
        return [highest * strength / STRENGTHS[-1] for strength in STRENGTHS]

    def _fit(self, price: float, steps: int, count_step: Callable[[int], Any]) -> None:
        parameters = list(self.layer.parameters())
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        usable = [each for each in self.batches if not each[1].held_out.all()]
        self.layer.train()
        with torch.enable_grad():
            for at in torch.randint(len(usable), (steps,), device="cpu").tolist():
                prefix, batch = usable[at]
                logits, masked = self._run(prefix, ~batch.held_out)
                masked.call.update_prior(masked.mask)
                loss = self._distortion(logits, batch) + price * masked.nats().to(logits.device)
                optimizer.zero_grad()
                (loss / len(logits)).backward(inputs=parameters)
                optimizer.step()
                decay.step()
                count_step(1)
        self.layer.eval()

    def _evaluate(self) -> tuple[float, float, Tensor]:
        measurement = LayerMeasurement(_PAIRWISE_EXAMPLES, self.seed)
        predictions = []
        self.layer.request_sampling(True)
        for prefix, batch in self.batches:
            logits, masked = self._run(prefix, batch.held_out)
            measurement.add(masked, identities_of(batch.hashes))
            predictions.append(decide(logits, self.meaning))
        call = self._run(self.batches[0][0])[1].call
        self.layer.request_sampling(None)
        repeats = Repeats.among(torch.cat([batch.hashes[batch.held_out.cpu()] for _, batch in self.batches]))
        return measurement.report(_RISK, repeats).upper.value, self._accuracy(predictions), call.kl(call.mask).cpu()

    def _run(self, prefix: Prefix, examples: Tensor | None = None) -> tuple[Tensor, MaskedCall]:
        output = self.replayer.replay(prefix)
        calls = [each for each in read(output, examples).calls if each.call.layer is self.layer]
        if len(calls) != 1:
            raise ValueError(f"The site runs {len(calls)} times in a forward. Name a module that runs once.")
        return self.meaning.logits(logits_of(output)[None])[0], calls[0]

    def _distortion(self, logits: Tensor, batch: Remembered) -> Tensor:
        """The cross-entropy from the clean model's prediction, summed over the labelled predictions."""
        if self.meaning.task == "multilabel":
            losses = F.binary_cross_entropy_with_logits(logits, batch.logits.sigmoid(), reduction="none")
        else:
            losses = -(batch.logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        return losses.where(_of_examples(batch.counted, ~batch.held_out), 0).sum()

    def _accuracy(self, predictions: list[Tensor]) -> float:
        correct = counted = 0
        for prediction, (_, batch) in zip(predictions, self.batches, strict=True):
            scored = _of_examples(batch.counted, batch.held_out)
            correct += int((prediction == batch.target)[scored].sum())
            counted += int(scored.sum())
        return correct / max(counted, 1)


def decide(logits: Tensor, meaning: Meaning) -> Tensor:
    return (logits > 0).long() if meaning.task == "multilabel" else logits.argmax(-1)


def _of_examples(counted: Tensor, examples: Tensor) -> Tensor:
    return (counted.reshape(len(examples), -1) & examples[:, None]).view(counted.shape)
