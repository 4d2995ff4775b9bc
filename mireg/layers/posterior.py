"""What the built-in families have in common: a posterior that works out its own sample, divergence and gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._utils.precision import no_autocast
from ..rates import internals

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
    constants: tuple[Any, ...] = ()
    #: Whether it may overwrite the values that it has worked out. They then have no gradient.
    in_place = False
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
    def draw(self) -> Any:
        """The randomness of one sample."""

    @abstractmethod
    def code(self, noise: Tensor) -> Tensor:
        """A sample, as a differentiable function of the inputs."""

    def code_for_gradients(self, noise: Tensor) -> Tensor:
        """Anything with the gradient of `code`, that draws nothing more."""
        return self.code(noise)

    @abstractmethod
    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The KL at each position, and the statistics whose means `refit` takes."""

    @abstractmethod
    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        """The gradient for each input, from those of `code` and `divergence`. It needs `in_place`."""

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        """Turn the means of `divergence`'s statistics into a table."""
        return means

    @staticmethod
    def typical_size(table: Tensor) -> Tensor:
        """Of a feature under a prior."""
        return table.new_ones(())

    @staticmethod
    def pooled(tables: Tensor, shares: Tensor) -> Tensor:
        """The table that fits a mixture of priors, which are stacked on a middle axis."""
        return shares @ tables

    @staticmethod
    def centred(table: Tensor, around: Tensor) -> Tensor:
        """A table from `refit`, with its variances around its own means."""
        return table

    def first_divergence(self) -> Tensor | None:
        """A bound on the KL to a fixed prior that suits features of any scale. None if the standard prior does."""
        return None

    def worth_saving(self) -> tuple[Tensor, ...]:
        """Small tensors that `gradients` would otherwise have to work out again."""
        return ()

    def restore(self, saved: Sequence[Tensor]) -> None:  # noqa: B027
        """Take back what `worth_saving` gave."""

    def rebuilt(self, in_place: bool = False) -> "Posterior":
        """A copy without cached values, which would hold memory, and may lack a gradient."""
        copy = type(self)(*self.inputs, *self.constants)
        copy.in_place = in_place
        return copy

    def detached(self) -> "Posterior":
        return type(self)(*(each.detach() for each in self.inputs), *self.constants)

    def is_as_built(self) -> bool:
        """Whether its parameters are still those that its inputs give. A subclass of a layer may have changed them."""
        return True


def sample_with_divergence(
    posterior: Posterior, table: Tensor, after_backward: Callable[[], None]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A sample, the KL at each position, and each example's sums of the statistics, for a prior without a gradient."""
    statistics: list[Tensor] = []
    code, kl = _SampleWithDivergence.apply((posterior, table, statistics, after_backward), *posterior.inputs)
    return code, kl, statistics


class _SampleWithDivergence(torch.autograd.Function):
    """One node that saves little more than its inputs. `python -m benchmarks.speed` shows what that gains."""

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        # The table is not a saved tensor: checkpointing would compute that again, from a prior that has moved on.
        original, ctx.table, statistics, ctx.after_backward = settings
        ctx.family = type(original)
        ctx.constants = original.constants
        posterior = original.rebuilt(in_place=True)
        noise = posterior.draw()
        kl, values = posterior.divergence(ctx.table)
        statistics += [sum_over_positions(value).detach() for value in values]
        ctx.save_for_backward(*inputs, noise, *posterior.worth_saving())
        return posterior.code(noise), kl

    @staticmethod
    def backward(ctx: Any, grad_code: Tensor, grad_kl: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = saved[: len(ctx.needs_input_grad) - 1]
        noise, *narrow = saved[len(inputs) :]
        ctx.after_backward()
        differentiated = torch.is_grad_enabled()
        with no_autocast(grad_code):
            if not differentiated and internals.may_overwrite(grad_code, grad_kl):
                posterior = ctx.family(*inputs, *ctx.constants)
                posterior.in_place = True
                posterior.restore(narrow)
                return None, *posterior.gradients(noise, ctx.table, grad_code, grad_kl)
            with torch.enable_grad():  # Autograd takes the gradient from the formulas.
                inputs = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
                posterior = ctx.family(*inputs, *ctx.constants)
                outputs = posterior.code_for_gradients(noise), posterior.divergence(ctx.table)[0]
            return None, *torch.autograd.grad(outputs, inputs, (grad_code, grad_kl), create_graph=differentiated)


def sum_over_positions(values: Tensor) -> Tensor:
    return values.sum(list(range(1, values.ndim - 1))) if values.ndim > 2 else values


def smooth(probs: Tensor, outcomes: int) -> Tensor:
    return probs * (1 - outcomes * RARE) + RARE
