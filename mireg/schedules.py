"""Rules that set β. Their state is tensors, so it is saved with the criterion and never recompiles a step."""

import math
import warnings

import torch
from torch import Tensor

from . import checks
from .runtime import Statistics, average_over_ranks


class Schedule(Statistics):
    """A constant β, and the base of the rules that change it."""

    beta: Tensor

    def __init__(self, beta: float) -> None:
        super().__init__()
        checks.non_negative("beta", beta)
        self.register_buffer("beta", torch.tensor(float(beta)))

    def observe(self, rate: Tensor, loss: Tensor | None) -> None:
        """Take note of a training batch's mean rate and mean task loss, before it is charged."""

    def step(self, validation_loss: float | Tensor | None) -> None:
        """Update β."""


class _Stepped(Schedule):
    """A rule that needs `criterion.step()`, and says so if that never comes."""

    steps: Tensor
    totals: Tensor
    _patience = 200
    _remedy = "Call `criterion.step()` after each optimizer step."

    def __init__(self, beta: float) -> None:
        super().__init__(beta)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("totals", torch.zeros(3))  # Batches, rate and loss since the last step.
        self._batches, self._stepped = 0, False

    def observe(self, rate: Tensor, loss: Tensor | None) -> None:
        seen = torch.stack([torch.ones_like(rate), rate, torch.zeros_like(rate) if loss is None else loss])
        self.totals.add_(torch.where(seen.sum().isfinite(), seen, 0))
        if not torch.compiler.is_compiling():
            self._batches += 1
            if self._batches == self._patience and not self._stepped:
                self._complain()

    def _advance(self) -> tuple[Tensor, Tensor]:
        """The mean rate and loss over all ranks since the last step: NaN if there was no batch."""
        batches, rate, loss = average_over_ranks(self.totals.clone())
        self.totals.zero_()
        self.steps.add_(1)
        self._stepped = True
        return rate / batches, loss / batches

    def _complain(self) -> None:
        warnings.warn(f"{type(self).__name__} was never stepped, so nothing steered β. {self._remedy}", stacklevel=2)

    def __del__(self) -> None:
        # Catches compiled runs, and runs that end before the patience does.
        unused = vars(self).get("_stepped", True) or self._batches >= self._patience or self.steps.is_meta
        if not unused and self.steps == 0 and self.totals[0] >= 20:
            self._complain()


class Warmup(_Stepped):
    """Raise β linearly from 0, then hold it. Call `criterion.step()` after each optimizer step.

    Args:
        beta: The final value.
        steps: The number of steps that it takes to get there.
    """

    def __init__(self, beta: float, steps: int) -> None:
        checks.non_negative("beta", beta)
        checks.count("steps", steps)
        super().__init__(0.0)
        self.final, self.length = beta, steps

    def step(self, validation_loss: float | Tensor | None) -> None:
        rate, _ = self._advance()
        if validation_loss is not None:  # A loop that steps after batches and after validations counts only once.
            self.steps.sub_(rate.isnan().float())
        self.beta.copy_(self.final * (self.steps / self.length).clamp_max(1))


class TargetRate(_Stepped):
    """Steer β so that the training rate holds a budget. Call `criterion.step()` after each optimizer step.

    Args:
        nats: The budget for each example.
        beta: Where β starts.
        max_beta: The most that it may reach.
    """

    integral: Tensor

    def __init__(self, nats: float, *, beta: float = 1e-3, max_beta: float = 1.0) -> None:
        for name, value in {"nats": nats, "beta": beta, "max_beta": max_beta}.items():
            checks.positive(name, value)
        super().__init__(beta)
        self.nats, self.limits = nats, (math.log(1e-7), math.log(max_beta))
        self.register_buffer("integral", torch.tensor(math.log(beta)))

    def step(self, validation_loss: float | Tensor | None) -> None:
        rate, _ = self._advance()
        # A PI controller in logarithms. The rate lags β by many steps, so the integral alone would oscillate.
        error = (rate.clamp_min(0) / self.nats).log().clamp(-0.5, 0.5)
        self.integral.add_(error.nan_to_num(), alpha=0.04).clamp_(*self.limits)
        beta = (self.integral + 6 * error).clamp(*self.limits).exp()
        self.beta.copy_(torch.where(error.isnan(), self.beta, beta))


class AutoBeta(_Stepped):
    """Steer β from the validation loss. Call `criterion.step(validation_loss)` after each validation.

    β rises while the validation loss is above the training loss, which includes the noise, and falls while it is not.
    If both losses get worse, it backs off. Pass the same loss as in training, averaged over examples and without the
    penalty.

    Args:
        beta: Where β starts. It fades with each batch until a validation first shows overfitting.
        max_beta: The most that it may reach.
    """

    opening: Tensor
    best: Tensor
    limit: Tensor
    _patience = 5000
    _remedy = "Call `criterion.step(validation_loss)` after each validation."

    def __init__(self, *, beta: float = 3e-3, max_beta: float = 0.05) -> None:
        checks.positive("beta", beta)
        checks.positive("max_beta", max_beta)
        super().__init__(min(beta, max_beta))
        self.max_beta = max_beta
        self.register_buffer("opening", torch.ones(()))  # 1 until a validation shows overfitting.
        self.register_buffer("best", torch.full((2,), math.inf))  # The best validation loss, and its training loss.
        self.register_buffer("limit", torch.tensor(float(max_beta)))

    def observe(self, rate: Tensor, loss: Tensor | None) -> None:
        super().observe(rate, loss)
        assert loss is not None
        # A small data set is memorized before a validation can tell, and a large one is only harmed by the penalty.
        # So β starts high, and fades with a time constant of 70 batches.
        faded = torch.fmin(self.beta * math.exp(-1 / 70), _ceiling(*average_over_ranks(torch.stack([rate, loss]))))
        self.beta.copy_(torch.where(self.opening > 0, faded, self.beta))

    def step(self, validation_loss: float | Tensor | None) -> None:
        if validation_loss is None:
            return  # So that a loop may step every kind of schedule after each batch.
        held_out = torch.as_tensor(validation_loss).detach().to(self.beta, copy=True).reshape(())
        checks.non_negative("validation_loss", average_over_ranks(held_out).item())
        rate, training = self._advance()
        if training.isnan():  # A validation before any training, such as a sanity check.
            return
        self._update_limit(held_out, training, rate)
        tolerated = training * math.exp(0.05)
        self.opening.mul_(held_out <= tolerated)
        # Up by tenfold at most, and down by half at most, so that it does not swing.
        self.beta.mul_((held_out / tolerated).nan_to_num().pow(8).clamp(0.5, 10))
        # The penalty is at least the gap, so that ten epochs are enough.
        self.beta.clamp_((held_out - tolerated) / rate.clamp_min(1e-3), _ceiling(rate, held_out))
        self.beta.clamp_max_(self.limit).clamp_min_(1e-6)

    def _update_limit(self, held_out: Tensor, training: Tensor, rate: Tensor) -> None:
        """Overfitting raises one loss. A heavy penalty raises both and leaves the gap, so β would rise without end."""
        if held_out < self.best[0]:
            self.best.copy_(torch.stack([held_out, training]))
        both_worse = held_out > 1.05 * self.best[0] and training > self.best[1]
        harmful = both_worse and self.beta * rate > 0.2 * held_out
        self.limit.copy_(self.beta / 3 if harmful else (1.1 * self.limit).clamp_max(self.max_beta))


def _ceiling(rate: Tensor, loss: Tensor) -> Tensor:
    """The β whose penalty is twice the loss. One far above that wrecks a pretrained backbone."""
    return 2 * loss.abs() / rate.clamp_min(1e-3)
