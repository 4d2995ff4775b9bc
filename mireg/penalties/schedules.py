"""Rules that set β as a plain number, the same for every layer that they price."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .._utils import checks
from .._utils.ranks import average_over_ranks
from .._utils.state import Stateful


class Schedule(Stateful):
    """A constant β, and the base of the rules that change it. Its state is tensors, so it never recompiles a step."""

    beta: Tensor

    def __init__(self, beta: float | None) -> None:
        super().__init__()
        if beta is not None:
            self.add_state("beta", beta)

    def observe(self, rate: Callable[[], Tensor], loss: Tensor | None) -> None:
        """Take the means of a training batch, before it is charged."""

    def current(self) -> Tensor:
        """β at the last layer."""
        return self.beta

    def step(self, validation_loss: float | Tensor | None) -> None:
        """Update β."""


class StepReminder:
    """Warns once if `criterion.step()` has not come within `patience` batches."""

    def __init__(self, patience: int, message: str) -> None:
        self.batches_left = patience
        self.message = message

    def count_batch(self) -> None:
        if not torch.compiler.is_compiling():
            self.batches_left -= 1
            if self.batches_left == 0:
                warnings.warn(self.message, stacklevel=2)

    def dismiss(self) -> None:
        self.batches_left = 0


class _PerStep(Schedule):
    """A rule that moves with each optimizer step."""

    _PATIENCE = 200
    steps: Tensor
    totals: Tensor

    def __init__(self, beta: float) -> None:
        super().__init__(beta)
        self.add_state("steps", 0)
        self.add_state("totals", [0, 0, 0])  # Batches, rate and loss since the last step.
        self._reminder = StepReminder(
            self._PATIENCE,
            f"{type(self).__name__} was never stepped, so nothing steered β. "
            "Call `criterion.step()` after each optimizer step.",
        )

    def observe(self, rate: Callable[[], Tensor], loss: Tensor | None) -> None:
        nats = rate()
        seen = torch.stack([torch.ones_like(nats), nats, torch.zeros_like(nats) if loss is None else loss.to(nats)])
        self.totals.add_(torch.where(seen.sum().isfinite(), seen, 0))
        self._reminder.count_batch()

    def _advance(self) -> Tensor:
        """The mean rate over all ranks since the last step: NaN if there was no batch."""
        average_over_ranks([self.totals])
        rate = self.totals[1] / self.totals[0]
        self.totals.zero_()
        self.steps.add_(1)
        self._reminder.dismiss()
        return rate


class Warmup(_PerStep):
    """Raise β linearly from 0, then hold it. Call `criterion.step()` after each optimizer step.

    Args:
        beta: The final value.
        steps: The number of steps that it takes to get there.

    Examples:
        >>> criterion = mireg.InformationPenalty(None, mireg.attach(nn.Linear(4, 3)), mireg.Warmup(0.1, steps=4))
        >>> criterion.step()
        >>> criterion.beta
        0.025
    """

    def __init__(self, beta: float, steps: int) -> None:
        checks.non_negative("beta", beta)
        checks.count("steps", steps)
        super().__init__(0.0)
        self.final = beta
        self.length = steps

    def step(self, validation_loss: float | Tensor | None) -> None:
        no_batch_since = self._advance().isnan()
        if validation_loss is not None:  # A loop that steps after batches and after validations counts only once.
            self.steps.sub_(no_batch_since.float())
        self.beta.copy_(self.final * (self.steps / self.length).clamp_max(1))


class TargetRate(_PerStep):
    """Steer β so that the training rate holds a budget. Call `criterion.step()` after each optimizer step.

    Args:
        nats: The budget for each example.
        beta: Where β starts.
        max_beta: The most that it may reach.

    Examples:
        >>> model = mireg.attach(nn.Linear(40, 3))
        >>> criterion = mireg.InformationPenalty(None, model, mireg.TargetRate(nats=5))
        >>> _ = criterion.penalty(model(torch.randn(8, 40)))
        >>> criterion.step()
        >>> bool(criterion.rate > 5), criterion.beta > 1e-3
        (True, True)
    """

    # A PI controller in logarithms. The rate lags β by many steps, so the integral alone would oscillate.
    _PROPORTIONAL_GAIN = 6.0
    _INTEGRAL_GAIN = 0.04
    _MAX_ERROR = 0.5
    _MIN_BETA = 1e-7
    integral: Tensor

    def __init__(self, nats: float, *, beta: float = 1e-3, max_beta: float = 1.0) -> None:
        for name, value in {"nats": nats, "beta": beta, "max_beta": max_beta}.items():
            checks.positive(name, value)
        super().__init__(beta)
        self.nats = nats
        self.limits = math.log(self._MIN_BETA), math.log(max_beta)
        self.add_state("integral", math.log(beta))

    def step(self, validation_loss: float | Tensor | None) -> None:
        error = (self._advance().clamp_min(0) / self.nats).log().clamp(-self._MAX_ERROR, self._MAX_ERROR)
        self.integral.add_(error.nan_to_num(), alpha=self._INTEGRAL_GAIN).clamp_(*self.limits)
        beta = (self.integral + self._PROPORTIONAL_GAIN * error).clamp(*self.limits).exp()
        self.beta.copy_(torch.where(error.isnan(), self.beta, beta))
