"""Predict by averaging over the noise (eq. 4)."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import checks
from .formulas import class_logits, entropy
from .layers import StochasticBottleneck
from .rates import Batch
from .record import logits_of
from .runtime import widen
from .sites import mode
from .tracking import require_bottlenecks, track

# The most code values that one pass may hold. More samples than fit take more passes.
_ELEMENTS = 2**25


@dataclass(frozen=True)
class Prediction:
    """Monte Carlo estimates for each example, in nats where they have a unit.

    Attributes:
        probs: The mean of the softmax over the noise, with the classes last. A single logit gives two classes.
        entropy: The entropy of `probs`: all of the uncertainty.
        disagreement: The part of it that is due to the noise: `entropy` less the samples' mean entropy.
        rate: As from `mireg.rate`.
    """

    probs: Tensor
    entropy: Tensor
    disagreement: Tensor
    rate: Tensor


@contextmanager
def sampling(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Turn the bottlenecks' noise on or off, whatever the mode. BatchNorm and dropout are left alone."""
    before = {layer: layer.sampling for layer in require_bottlenecks(model).values()}
    try:
        for layer in before:
            layer.sampling = enabled
        yield
    finally:
        for layer, was in before.items():
            layer.sampling = was


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Eval mode with the noise on and no gradients: how the sampled model is measured."""
    with sampling(model), mode(track(model), training=False), torch.no_grad():
        yield


def predict(model: nn.Module, *inputs: Any, samples: int = 32, **kwargs: Any) -> Prediction:
    """Average the softmax over `samples` draws of the noise, in eval mode and without gradients.

    With bottlenecks at the head, the backbone runs once. Elsewhere, the model runs once for each sample.

    Args:
        model: A model with bottlenecks. Its mode is restored afterwards.
        *inputs: The model's arguments.
        samples: The number of draws.
        **kwargs: The model's keywords.
    """
    checks.count("samples", samples)
    sums: list[Any] = [0, 0, 0]
    with observing(model):
        for logits, batch in draw_logits(model, inputs, kwargs, samples):
            probs = logits.softmax(-1)
            parts = probs.sum(0), entropy(probs).sum(0), batch.rates() * len(logits)
            sums = [total + part / samples for total, part in zip(sums, parts, strict=True)]
    probs, mean_entropy, rate = sums
    total = entropy(probs)
    return Prediction(probs, total, (total - mean_entropy).clamp_min(0), rate)


def draw_logits(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], samples: int
) -> Iterator[tuple[Tensor, Batch]]:
    """Yield logits of shape (draws, batch, ..., classes) with their calls, until there have been `samples` draws."""
    stacking = True
    while samples:
        drawn = _Stacker(samples).run(model, args, kwargs) if stacking else None
        if drawn is None:
            stacking = False
            output = model(*args, **kwargs)
            drawn = logits_of(output).unsqueeze(0), Batch(output)
        logits, batch = drawn
        layer = batch.charges[-1].call.layer
        if logits.ndim == 2:  # The model squeezed its single logit.
            logits = logits.unsqueeze(-1)
        elif layer.at_head and layer.dim == 1:
            logits = logits.movedim(2, -1)
        samples -= len(logits)
        yield widen(class_logits(logits)), batch


class _Stacker:
    """Draws many samples in one pass: each bottleneck stacks its draws along the batch axis for the head."""

    def __init__(self, wanted: int) -> None:
        self.wanted, self.copies, self.rows = wanted, 0, 0
        self.scores: Tensor | None = None

    def run(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Batch] | None:
        """None if the rest of the model does not treat the stack as a larger batch."""
        with ExitStack() as hooks:
            for name, layer in require_bottlenecks(model).items():
                hooks.enter_context(layer.register_forward_hook(self._stack))
                if layer.at_head:
                    head = model.get_submodule(name.rpartition(".")[0])
                    hooks.enter_context(head.register_forward_hook(self._keep_scores))
            try:
                output = model(*args, **kwargs)
            except (RuntimeError, ValueError):
                return None  # A fault that is not the stack's comes back in the plain pass.
        logits, batch = logits_of(output), Batch(output)
        mask = batch.charges[-1].mask
        if len(logits) == self.copies * self.rows:
            return logits.unflatten(0, (self.copies, self.rows)), batch
        if self.scores is not None and mask is not None and len(batch.charges) == 1 and logits.ndim == 2:
            # A decoder picked its last tokens from the first draw alone. Pick them from all.
            picked = self.scores.unflatten(0, (self.copies, self.rows))[:, mask]
            if torch.equal(picked[0], logits):
                return picked, batch
        return None

    def _stack(self, layer: StochasticBottleneck, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        x = args[0]
        if not self.copies:
            self.copies = max(1, min(self.wanted, _ELEMENTS // max(x.numel(), output.numel(), 1)))
            self.rows = len(x)
        if len(x) != self.rows or not (layer.at_head or x.ndim == 2):
            raise RuntimeError("This bottleneck is too deep in the model to stack its draws.")
        return layer.resample(x, self.copies)

    def _keep_scores(self, head: nn.Module, args: Any, output: Tensor) -> None:
        self.scores = output
