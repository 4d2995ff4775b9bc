"""What the built-in families have in common: a posterior that works out its own sample, divergence and gradients."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils.precision import no_autocast

#: No prior gives an outcome less than this probability, so that every rate is finite.
RARE = 1e-6


class Posterior(ABC):
    """A distribution with the units on its last axis, whose prior is a table.

    The table has one column for each unit and one row for each moment, so that one `Prior` serves every family.
    A subclass is also a `torch.distributions.Distribution`, and its constructor takes `inputs` and `constants`.
    """

    #: The number of rows in a prior's table.
    rows: ClassVar[int]

    inputs: tuple[Tensor, ...]
    constants: tuple[float, ...] = ()
    #: What the layer returns when it does not sample.
    centre: Tensor

    @abstractmethod
    def __init__(self, *arguments: Any) -> None: ...

    @staticmethod
    @abstractmethod
    def table(free: Tensor) -> Tensor:
        """Map unconstrained numbers to a prior's table. Zeros give the standard prior."""

    @staticmethod
    @abstractmethod
    def prior(table: Tensor) -> Distribution: ...

    @classmethod
    @abstractmethod
    def adopt(cls, distribution: Distribution) -> "Posterior | None":
        """The same distribution as a member of this family, if it is one. A subclass of a layer may return any."""

    @abstractmethod
    def draw(self, shared: bool) -> tuple[Tensor, ...]:
        """The randomness of one sample. With `shared`, the examples' noise need only be uncorrelated."""

    @abstractmethod
    def code(self, draws: tuple[Tensor, ...]) -> Tensor:
        """A sample, as a differentiable function of the inputs. Without gradients, it may overwrite cached values."""

    @abstractmethod
    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The KL at each position, and the statistics whose means `refit` takes."""

    @abstractmethod
    def gradients(self, draws: tuple[Tensor, ...], table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        """The gradient for each input, from those of `code` and `divergence`. It may overwrite cached values."""

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        """Turn the means of `divergence`'s statistics into a table."""
        return means

    def first_divergence(self) -> Tensor | None:
        """A bound on the KL to a fixed prior that suits features of any scale. None if the standard prior does."""
        return None

    def worth_saving(self) -> tuple[Tensor, ...]:
        """Small tensors that `gradients` would otherwise have to work out again."""
        return ()

    def restore(self, saved: tuple[Tensor, ...]) -> None:  # noqa: B027
        """Take back what `worth_saving` gave."""

    def rebuilt(self) -> "Posterior":
        """A copy without cached values, which would hold memory, and may lack a gradient."""
        return type(self)(*self.inputs, *self.constants)

    def is_as_built(self) -> bool:
        """Whether its parameters are still those that its inputs give. A subclass of a layer may have changed them."""
        return True


def sample_with_divergence(posterior: Posterior, table: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A sample, the KL at each position, and each example's sums of the statistics, for a prior without a gradient."""
    statistics: list[Tensor] = []
    family, constants = type(posterior), posterior.constants
    code, kl = _SampleWithDivergence.apply(
        lambda *inputs: family(*inputs, *constants), table, statistics, *posterior.inputs
    )
    return code, kl, statistics


class _SampleWithDivergence(torch.autograd.Function):
    """One node that saves little more than its inputs. `python -m benchmarks.speed` shows what that gains."""

    @staticmethod
    def forward(
        ctx: Any, build: Any, table: Tensor, statistics: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        posterior = build(*inputs)
        draws = posterior.draw(shared=True)
        kl, values = posterior.divergence(table)
        statistics += [sum_over_positions(value).detach() for value in values]
        ctx.save_for_backward(*inputs, *draws, *posterior.worth_saving())
        ctx.build = build
        ctx.ends = len(inputs), len(inputs) + len(draws)
        # Not a saved tensor: checkpointing would compute that again, from a prior that has moved on.
        ctx.table = table
        return posterior.code(draws), kl

    @staticmethod
    def backward(ctx: Any, grad_code: Tensor, grad_kl: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = saved[: ctx.ends[0]]
        draws = saved[ctx.ends[0] : ctx.ends[1]]
        with no_autocast(grad_code):
            if not torch.is_grad_enabled():
                posterior = ctx.build(*inputs)
                posterior.restore(saved[ctx.ends[1] :])
                return None, None, None, *posterior.gradients(draws, ctx.table, grad_code, grad_kl)
            # The gradient is itself being differentiated, so autograd takes it from the formulas.
            inputs = [each.view_as(each) if each.requires_grad else each.detach().requires_grad_() for each in inputs]
            posterior = ctx.build(*inputs)
            outputs = posterior.code(draws), posterior.divergence(ctx.table)[0]
            return None, None, None, *torch.autograd.grad(outputs, inputs, (grad_code, grad_kl), create_graph=True)


def sum_over_positions(values: Tensor) -> Tensor:
    return values.sum(list(range(1, values.ndim - 1))) if values.ndim > 2 else values


def smooth(probs: Tensor, outcomes: int) -> Tensor:
    return probs * (1 - outcomes * RARE) + RARE
