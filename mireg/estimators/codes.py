"""Posteriors in the one form that the estimators read."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, Independent, LogNormal, Normal

from ..layers.lognormal import SignedLogNormal, SignedPosterior
from ..rates.reading import MaskedCall


class Family(IntEnum):
    """A log-normal code is a normal one in the logarithm, and has the same information."""

    BERNOULLI = 0
    NORMAL = 1
    SIGNED = 2


#: What is kept of each unit. A signed code's exact zero is filled with N(0, 1) noise, which carries nothing.
FIELDS = {Family.BERNOULLI: ("logits",), Family.NORMAL: ("loc", "scale"), Family.SIGNED: ("loc", "scale", "sign")}


class EstimatorError(ValueError):
    """An estimator does not apply to this code. The message names one that does."""


class Codes(NamedTuple):
    """The posteriors of a batch. Each field has the shape (examples, positions, units), and the mask the first two."""

    family: Family
    fields: tuple[Tensor, ...]
    mask: Tensor | None = None

    @staticmethod
    @torch.no_grad()
    def of(posterior: Distribution, mask: Tensor | None = None) -> "Codes":
        family, fields = _fields(posterior)
        fields = [field.detach() for field in torch.broadcast_tensors(*fields)]
        shape = fields[0].shape
        if len(shape) < 2:
            raise ValueError(f"Expected a posterior of shape (batch, ..., units), got {tuple(shape)}.")
        if mask is not None:
            if mask.shape not in (shape[:1], shape[:-1]):
                raise ValueError(f"The mask has shape {tuple(mask.shape)}. Use {tuple(shape[:-1])}.")
            mask = mask.to(fields[0].device, torch.bool).unsqueeze(1).flatten(1)
        fields = [field.unsqueeze(1).flatten(1, -2) for field in fields]
        return Codes(family, tuple(fields), None if mask is None else mask.expand(fields[0].shape[:2]))

    @staticmethod
    @torch.no_grad()
    def of_a_call(masked: MaskedCall, examples: int) -> "Codes":
        family, fields = _fields(masked.call.distribution())
        grouped = tuple(
            masked.by_example(field.detach(), examples, trailing=1) for field in torch.broadcast_tensors(*fields)
        )
        return Codes(family, grouped, None if masked.mask is None else masked.by_example(masked.mask, examples))

    @property
    def examples(self) -> int:
        return len(self.fields[0])

    @property
    def units(self) -> int:
        return self.fields[0].shape[-1]

    def draw(self, seed: int) -> Tensor:
        """A code for each position. A log-normal one is given by its logarithm."""
        first = self.fields[0]
        generator = torch.Generator("cpu").manual_seed(seed)
        if self.family == Family.BERNOULLI:
            return torch.rand(first.shape, generator=generator, device="cpu").to(first).lt_(first.sigmoid())
        noise = torch.randn(first.shape, generator=generator, device="cpu").to(first)
        normal = first + self.fields[1] * noise
        return normal if self.family == Family.NORMAL else self.fields[2] * normal.exp()

    def by_example(self) -> Tensor:
        """All the positions of each example that counts as one wide code, of shape (examples, fields, units)."""
        values = torch.stack(self.fields, 1)
        if self.mask is None:
            return values.flatten(2)
        lengths = self.mask.sum(1)
        lengths = lengths[lengths > 0]
        if (lengths != lengths[:1]).any():
            raise EstimatorError('Pairwise estimators need codes of one length. Use "covariance" or "marginal".')
        length = int(lengths[0]) if len(lengths) else 0
        return values.transpose(1, 2)[self.mask].unflatten(0, (len(lengths), length)).transpose(1, 2).flatten(2)


def only_call(calls: list[MaskedCall]) -> MaskedCall:
    if len(calls) > 1:
        names = [each.call.layer.name for each in calls]
        raise EstimatorError(
            f"This estimator takes one call of one layer, and the forward ran {names}. Choose one with `layer=`, "
            'use `mireg.measure` for each in turn, or use the "kl" estimator for the total.'
        )
    return calls[0]


def _fields(posterior: Distribution) -> tuple[Family, list[Tensor]]:
    while isinstance(posterior, Independent):
        posterior = posterior.base_dist
    if isinstance(posterior, (Normal, LogNormal)):
        return Family.NORMAL, [posterior.loc, posterior.scale]
    if isinstance(posterior, Bernoulli):
        return Family.BERNOULLI, [posterior.logits]
    if isinstance(posterior, SignedLogNormal):
        loc = posterior.loc
        sign = (
            posterior.sign if isinstance(posterior, SignedPosterior) else (posterior.sign_probs.argmax(-1) - 1).to(loc)
        )
        return Family.SIGNED, [loc.where(sign != 0, 0), posterior.scale.where(sign != 0, 1), sign]
    raise EstimatorError(
        f'This estimator takes Normal, LogNormal or Bernoulli codes, got {type(posterior).__name__}. Use "kl".'
    )
