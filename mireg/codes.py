"""The posteriors of the built-in layers, as plain tensors with the units on the last axis.

A prior is a table with one column a unit and one row a moment, so that one `Prior` module serves every family.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, LogNormal, Normal

from .distributions import SignedLogNormal
from .formulas import bernoulli_kl, normal_kl
from .runtime import process_rank

# No prior gives an outcome less than this probability, so every rate is finite.
_RARE = 1e-6


class Code(ABC):
    """The posterior of one batch."""

    #: A tensor of the code's shape that depends on all of the layer's parameters.
    anchor: Tensor

    @abstractmethod
    def distribution(self) -> Distribution: ...

    @abstractmethod
    def sample(self) -> Tensor: ...

    @abstractmethod
    def centre(self) -> Tensor:
        """What the layer returns when it does not sample."""


class TableCode(Code):
    """A code whose prior is a table of moments."""

    rows: ClassVar[int]

    @staticmethod
    @abstractmethod
    def table(free: Tensor) -> Tensor:
        """Map unconstrained numbers to a prior. Zeros give the standard one."""

    @staticmethod
    @abstractmethod
    def prior(table: Tensor) -> Distribution: ...

    @abstractmethod
    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The KL at each position, and for each row the values whose mean is that row of a better table."""

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        """Turn the means of `kl`'s values into a table."""
        return means


class NormalCode(TableCode):
    """Rows: mean, variance."""

    rows = 2

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc = loc
        self.scale = self.anchor = scale

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return torch.stack([free[0], free[1].exp()])

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return Normal(table[0], table[1].sqrt())

    def distribution(self) -> Distribution:
        return Normal(self.loc, self.scale, validate_args=False)

    def sample(self) -> Tensor:
        return torch.addcmul(self.loc, self.scale, _own(torch.randn_like(self.scale)))

    def centre(self) -> Tensor:
        return self.loc

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        kl, spread = normal_kl(self.loc, self.scale, *table.unbind())
        return kl, [self.loc, spread]

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        means[1].mul_(table[1])
        return means


class LogNormalCode(NormalCode):
    """A normal code in the logarithm. `value` is the output without noise."""

    def __init__(self, value: Tensor, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc, scale)
        self.value = value

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return LogNormal(table[0], table[1].sqrt())

    def distribution(self) -> Distribution:
        return LogNormal(self.loc, self.scale, validate_args=False)

    def sample(self) -> Tensor:
        return super().sample().exp_()

    def centre(self) -> Tensor:
        return self.value


class SignedLogNormalCode(LogNormalCode):
    """Rows: mean and variance of the log-magnitude, then the probabilities of −1, 0 and 1.

    The noise leaves the sign alone, so the sign is charged in full, and a zero is charged nothing more.
    """

    rows = 5

    def __init__(self, value: Tensor, loc: Tensor, scale: Tensor) -> None:
        super().__init__(value, loc, scale)
        self.sign = value.detach().sign()

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return torch.cat([NormalCode.table(free), free[2:].softmax(0)])

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return SignedLogNormal(table[0], table[1].sqrt(), _smooth(table[2:], 3).T)

    def distribution(self) -> Distribution:
        return SignedLogNormal(self.loc, self.scale, F.one_hot(self.sign.long() + 1, 3).to(self.loc.dtype))

    def sample(self) -> Tensor:
        return self.sign * super().sample()

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        loc, variance = table[0], table[1]
        positive = self.sign.relu()
        negative = positive - self.sign
        zero = 1 - self.sign.abs()
        # A zero takes the prior's own moments: its KL vanishes, and it does not move the prior.
        filled = torch.lerp(self.loc, loc, zero)
        kl, spread = normal_kl(filled, torch.lerp(self.scale, variance.sqrt(), zero), loc, variance)
        cost = _smooth(table[2:], 3).log()
        signs = (negative * cost[0]).addcmul(zero, cost[1]).addcmul(positive, cost[2]).sum(-1)
        return kl - signs, [filled, spread, negative, zero, positive]

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        live = (1 - means[3]).clamp_min(1e-3)  # Takes out what the zeros were filled with.
        means[0] = table[0] + (means[0] - table[0]) / live
        means[1] = table[1] * (1 + (means[1] - 1) / live).clamp_min(1e-6)
        return means


class BernoulliCode(TableCode):
    """Row: the probability of 1."""

    rows = 1

    def __init__(self, logits: Tensor) -> None:
        self.logits = self.anchor = logits
        self.probs = logits.sigmoid()

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return free.sigmoid()

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return Bernoulli(_smooth(table[0], 2))

    def distribution(self) -> Distribution:
        return Bernoulli(logits=self.logits, validate_args=False)

    def sample(self) -> Tensor:
        """Exact zeros and ones, with the gradient of the probabilities."""
        probs = self.probs.detach()
        return (self.probs - probs).add_(_own(torch.rand_like(probs)) < probs)

    def centre(self) -> Tensor:
        return self.probs

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        return bernoulli_kl(self.logits, self.probs, _smooth(table[0], 2)), [self.probs]


def _smooth(probs: Tensor, outcomes: int) -> Tensor:
    return probs * (1 - outcomes * _RARE) + _RARE


def _own(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
