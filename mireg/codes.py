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
from .runtime import no_autocast, process_rank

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
        """The KL at each position, and the values whose means `refit` takes."""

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
        return (self.scale * _own(torch.randn_like(self.scale))).add_(self.loc)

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

    def __init__(self, value: Tensor, scale: Tensor) -> None:
        # Less α²/2, so that the mean of the code is the value.
        super().__init__(value, log_magnitude(value.abs()).addcmul_(scale, scale, value=-0.5), scale)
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
        # Through the value, not its logarithm, so that an exact zero still gets a gradient.
        noise = _own(torch.randn_like(self.scale)).sub_(self.scale, alpha=0.5)
        return (self.scale * noise).exp_() * self.value

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        loc, variance = table[0], table[1]
        live = self.sign.abs()
        # A zero takes the prior's own moments, so its KL vanishes.
        filled = torch.lerp(loc, self.loc, live)
        kl, spread = normal_kl(filled, torch.lerp(variance.sqrt(), self.scale, live), loc, variance)
        negative, zero, positive = _smooth(table[2:], 3).log()
        with no_autocast(live):
            signs = self.sign @ ((positive - negative) / 2) + live @ ((positive + negative) / 2 - zero) + zero.sum()
        return kl - signs, [filled, spread, self.sign, live]

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        filled, spread, sign, live = means
        share = live.clamp_min(1e-3)  # Takes out what the zeros were filled with.
        loc, variance = table[0] + (filled - table[0]) / share, table[1] * (1 + (spread - 1) / share).clamp_min(1e-6)
        return torch.stack([loc, variance, (live - sign) / 2, 1 - live, (live + sign) / 2])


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
        return (self.probs - probs).add_(_own(torch.rand_like(probs)).lt_(probs))

    def centre(self) -> Tensor:
        return self.probs

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        return bernoulli_kl(self.logits, self.probs, _smooth(table[0], 2)), [self.probs]


def log_magnitude(magnitude: Tensor) -> Tensor:
    """The offset is below float32's resolution above 1e-10. It keeps the logarithm and its gradient finite."""
    return (magnitude + 1e-18).log()


def _smooth(probs: Tensor, outcomes: int) -> Tensor:
    return probs * (1 - outcomes * _RARE) + _RARE


def _own(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
