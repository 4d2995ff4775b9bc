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
from .formulas import TINY, BernoulliKL, LogNormalSample, MagnitudeKL, NormalKL, log_mean
from .fusing import evaluate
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
        kl, spread = evaluate(NormalKL, self.loc, self.scale, *table.unbind())
        return kl, [self.loc, spread]

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        means[1].mul_(table[1])
        return means


class LogNormalCode(NormalCode):
    """A normal code in the logarithm. `value` is the output without noise."""

    def __init__(self, value: Tensor, scale: Tensor) -> None:
        super().__init__((value + TINY).log(), scale)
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


class SignedLogNormalCode(TableCode):
    """Rows: mean and variance of the log-magnitude, then the probabilities of −1, 0 and 1.

    The noise leaves the sign alone, so the sign is charged in full, and a zero is charged nothing more.
    """

    rows = 5

    def __init__(self, value: Tensor, scale: Tensor) -> None:
        self.value = value
        self.scale = self.anchor = scale

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return torch.cat([NormalCode.table(free), free[2:].softmax(0)])

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return SignedLogNormal(table[0], table[1].sqrt(), _smooth(table[2:], 3).T)

    def distribution(self) -> Distribution:
        signs = F.one_hot(self.value.sign().long() + 1, 3).to(self.value.dtype)
        return SignedLogNormal(log_mean(self.value, self.scale), self.scale, signs)

    def sample(self) -> Tensor:
        return evaluate(LogNormalSample, self.value, self.scale, _own(torch.randn_like(self.scale)))

    def centre(self) -> Tensor:
        return self.value

    def kl(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        kl, loc, spread, sign, live = evaluate(MagnitudeKL, self.value, self.scale, table[0], table[1])
        negative, zero, positive = _smooth(table[2:], 3).log()
        with no_autocast(sign):
            log_signs = sign @ ((positive - negative) / 2) + live @ ((positive + negative) / 2 - zero) + zero.sum()
        return kl - log_signs, [loc, spread, sign, live]

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        loc, spread, sign, live = means
        # A unit that was zero throughout keeps its moments.
        moments = torch.where(live > 0, torch.stack([loc, spread * table[1]]) / live, table[:2])
        return torch.cat([moments, torch.stack([(live - sign) / 2, 1 - live, (live + sign) / 2])])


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
        return evaluate(BernoulliKL, self.logits, self.probs, _smooth(table[0], 2))[0], [self.probs]


def _smooth(probs: Tensor, outcomes: int) -> Tensor:
    return probs * (1 - outcomes * _RARE) + _RARE


def _own(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
