"""Posteriors in the one form that the estimators read.

That form is a float64 tensor of shape (examples, fields, units). The number of fields tells the family:

1. Bernoulli: logits.
2. Normal: mean and standard deviation. A log-normal code is a normal one in the logarithm, with the same information.
3. Signed log-normal: those two and the sign. A zero is filled with N(0, 1) noise, which carries nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, Independent, LogNormal, Normal

from ..distributions import SignedLogNormal
from ..rates import Batch, Charge

BERNOULLI, NORMAL, SIGNED = 1, 2, 3


class Unservable(ValueError):
    """An estimator cannot serve this layer. The message names one that can."""


class Posteriors(NamedTuple):
    """A batch, with `values` of shape (examples, positions, fields, units)."""

    values: Tensor
    mask: Tensor | None = None

    @staticmethod
    def of(posterior: Distribution, mask: Tensor | None = None) -> "Posteriors":
        values = torch.stack(torch.broadcast_tensors(*_fields(posterior)), -2).detach().double()
        if values.ndim < 3:
            raise ValueError(f"Expected a posterior of shape (batch, ..., units), got {tuple(posterior.batch_shape)}.")
        if mask is not None and mask.shape not in (values.shape[:1], values.shape[:-2]):
            raise ValueError(f"The mask has shape {tuple(mask.shape)}. Use {tuple(values.shape[:-2])}.")
        values = values.unsqueeze(1).flatten(1, -3)
        if mask is None:
            return Posteriors(values)
        mask = mask.to(values.device, torch.bool).unsqueeze(1).flatten(1).expand(values.shape[:2])
        return Posteriors(values[mask.any(1)], mask[mask.any(1)])

    @staticmethod
    def charged(charge: Charge) -> "Posteriors":
        return Posteriors.of(charge.call.code.distribution(), charge.mask)

    def by_position(self) -> Tensor:
        """Each position as an example of its own."""
        return self.values.flatten(0, 1) if self.mask is None else self.values[self.mask]

    def by_example(self) -> Tensor:
        """All the positions of an example as one wide code."""
        values = self.values
        if self.mask is not None and len(values):
            lengths = self.mask.sum(1)
            if (lengths != lengths[0]).any():
                raise Unservable('Pairwise estimators need codes of one length. Use "covariance" or "marginal".')
            values = values[self.mask].unflatten(0, (len(values), -1))
        return values.transpose(1, 2).flatten(2)


def only_charges(batch: Batch, name: str | None = None) -> list[Charge]:
    """The one call in each forward of the layer `name`, or of the only layer."""
    found = [[each for each in charges if name in (None, each.call.layer.name)] for charges in batch.forwards]
    if any(len(charges) > 1 for charges in found):
        names = [charge.call.layer.name for charge in found[0]]
        raise Unservable(
            f"This estimator takes one call of one layer, and the forward ran {names}. Choose one with `layer=`, "
            'use `mireg.measure` for each in turn, or use the "kl" estimator for the total.'
        )
    return [charge for charges in found for charge in charges]


def _fields(posterior: Distribution) -> list[Tensor]:
    while isinstance(posterior, Independent):
        posterior = posterior.base_dist
    if isinstance(posterior, (Normal, LogNormal)):
        return [posterior.loc, posterior.scale]
    if isinstance(posterior, Bernoulli):
        return [posterior.logits]
    if isinstance(posterior, SignedLogNormal):
        sign = posterior.sign_probs.argmax(-1) - 1
        return [posterior.loc.where(sign != 0, 0), posterior.scale.where(sign != 0, 1), sign]
    raise Unservable(
        f'This estimator takes Normal, LogNormal or Bernoulli codes, got {type(posterior).__name__}. Use "kl".'
    )
