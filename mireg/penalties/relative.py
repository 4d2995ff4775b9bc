"""A β that the user did not choose: it fits each site's size and the loss's scale.

At its optimum, a price β makes noise that adds about β / 2 to the loss for each scalar of the code that stays in use.
So with β = strength · loss / scalars, the noise of a site adds at most about strength / 2 of the loss, at any site.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils import checks
from .._utils.ranks import average_over_ranks
from ..noisy_labels import NoisyLabelLoss
from .schedules import Schedule, StepReminder


class DefaultBeta(Schedule):
    """A small and constant strength, which the sites share. It has no state."""

    STRENGTH = 0.02

    def __init__(self, beta: float | None = None) -> None:
        super().__init__(beta)
        #: β for a strength of 1 is the size of this loss times this factor. Both are those of the last batch.
        self.unit: tuple[Tensor, Any] = torch.ones((), dtype=torch.float32, device="cpu"), 1.0

    def strength_of_each(self, sites: int) -> Tensor | float:
        return self.STRENGTH / sites

    def current(self) -> Tensor:
        return self.STRENGTH * self._beta_for_a_strength()

    def set_unit(self, loss: Tensor, terms_per_scalar: Any, sites: int) -> None:
        vars(self)["unit"] = loss, terms_per_scalar / sites  # A module's own `__setattr__` is slow.

    def _beta_for_a_strength(self) -> Tensor:
        loss, factor = self.unit
        return loss.abs() * factor


class AutoBeta(DefaultBeta):
    """Steer β from the validation loss. Call `criterion.step(validation_loss)` after each validation.

    β starts low. It rises while the validation loss is more than about 20% above the training loss, which includes
    the noise, and falls while it is not. Each layer is priced for its size, and the scale of the loss does not matter.
    The two losses are compared as they are, so take the validation loss from the criterion too.

    Args:
        beta: Where β starts at the last layer, if you want to choose that.
        max_beta: The most that it may reach there.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, mireg.AutoBeta())
        >>> _ = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))
        >>> before = criterion.beta
        >>> criterion.step(validation_loss=2 * criterion.task_loss)
        >>> criterion.beta > before
        True
    """

    STRENGTH = 0.05  # Where it starts, and where a rise starts from if it has fallen further.
    _LEAST_STRENGTH = 0.001
    # The limit grows with what the model has gained on the validation set. A penalty that outweighs that gain pulls
    # the backbone apart, whatever the gap is.
    _LIMIT_FOR_A_GAIN = 4.0
    _LIMITS = 1.0, 30.0
    _TOLERATED_GAP = 0.2  # Between the two losses, as a share of their mean size.
    _NO_GAP_FROM = 0.5  # The share of the training loss that wrong labels explain.
    _GAIN = 3.0
    _MAX_RISE = 1.5  # Of the strength's logarithm, at one validation.
    _MAX_FALL = 0.7
    _USUAL_BATCHES = 8, 50  # Between two validations.
    _MAX_WEIGHT = 2.5
    _RELIEF = 0.01  # For each batch on which the training loss is above the validation loss.
    _MEMORY = 100  # Of the training loss, in batches.
    _BATCH_NORM_LAG = 50  # Batches until running statistics describe the new data.
    _PATIENCE = 50_000

    strength: Tensor
    totals: Tensor
    batches: Tensor
    initial_loss: Tensor
    validation_loss: Tensor

    def __init__(self, *, beta: float | None = None, max_beta: float | None = None) -> None:
        for name, value in {"beta": beta, "max_beta": max_beta}.items():
            if value is not None:
                checks.positive(name, value)
        super().__init__(beta or 0.0)
        self.max_beta = max_beta
        #: Whether the model has running statistics. The criterion sets it.
        self.has_batch_norm = False
        self.add_state(
            "strength", self.STRENGTH if beta is None else math.nan
        )  # The first batch turns `beta` into one.
        self.add_state("totals", [0, 0, 0])  # Since the last validation: fading sums of the loss and of 1, and a count.
        self.add_state("batches", 0)  # Before the last validation.
        self.add_state("initial_loss", math.nan)
        self.add_state("validation_loss", math.nan)
        self._started = False  # Whether it is known to have seen a batch.
        self._constants = torch.empty(0, device="meta")
        self._reminder = StepReminder(
            self._PATIENCE,
            "AutoBeta was never stepped, so nothing steered β. "
            "Call `criterion.step(validation_loss)` after each validation.",
        )
        self._apply(lambda tensor: tensor)

    def strength_of_each(self, sites: int) -> Tensor:
        strength = self.strength.nan_to_num(0, 0, 0)  # A copy, so that a step before the backward changes nothing.
        return strength if self.max_beta is None else strength.fmin(self.max_beta / self._beta_for_a_strength())

    def current(self) -> Tensor:
        beta = self.strength_of_each(1) * self._beta_for_a_strength().to(self.strength.device)
        return torch.where(self.strength.isnan(), self.beta, beta)

    def set_unit(self, loss: Tensor, terms_per_scalar: Any, sites: int) -> None:
        vars(self)["unit"] = loss, terms_per_scalar  # It sees the noise of all the sites in the training loss.

    def observe(self, rate: Callable[[], Tensor], loss: Tensor | None) -> None:
        assert loss is not None
        if torch.compiler.is_compiling() or not self._started:
            self._start(loss)
        of_the_loss, of_one, kept = self._constants
        # A loss that is not finite spoils all three entries, and adds nothing.
        seen = torch.addcmul(of_one, of_the_loss, loss).nan_to_num_(0, 0, 0)
        totals = self.totals.mul_(kept).add_(seen)
        # A rise that went too far is taken back at once, however long it is until the next validation.
        too_noisy = (totals[0] > self.validation_loss * totals[1]) & (totals[2] > self._MEMORY)
        self.strength.addcmul_(self.strength, too_noisy, value=-self._RELIEF)
        self._reminder.count_batch()

    def _start(self, loss: Tensor) -> None:
        self.initial_loss.copy_(torch.where(self.initial_loss.isfinite(), self.initial_loss, loss))
        self.strength.copy_(
            torch.where(self.strength.isfinite(), self.strength, self.beta / self._beta_for_a_strength())
        )
        if not (torch.compiler.is_compiling() or loss.is_meta):  # Looking waits for the device, so that ends here.
            self._started = bool((self.initial_loss + self.strength).isfinite())

    def step(self, validation_loss: float | Tensor | None, noisy: NoisyLabelLoss | None = None) -> None:
        if validation_loss is None:
            return  # So that a loop may step every kind of schedule after each batch.
        held_out = self._over_ranks(validation_loss)
        held_out = held_out if noisy is None else noisy.as_on_training_labels(held_out)
        self._reminder.dismiss()
        loss, weight, recent = self.totals.tolist()
        self.totals.zero_()
        self.batches.add_(recent)
        if not recent or self._is_lagging(loss / weight, held_out):
            return
        # Wrong labels put a floor under both losses, and a gap of the usual share would let the model memorize them.
        explained = 0 if noisy is None else noisy.explained_share(loss / weight)
        tolerated = self._TOLERATED_GAP * max(1 - explained / self._NO_GAP_FROM, 0)
        gap = _relative_gap(held_out, loss / weight) - tolerated
        move = min(max(self._GAIN * gap, -self._MAX_FALL), self._MAX_RISE) * self._weight_of_a_validation(recent)
        gain = (self.initial_loss.item() - held_out) / max(abs(held_out), 1e-30)
        limit = min(max(self._LIMIT_FOR_A_GAIN * gain, self._LIMITS[0]), self._LIMITS[1])
        strength = self.strength_of_each(1).item()
        start = max(strength, self.STRENGTH) if move > 0 else strength
        floor = min(strength, self._LEAST_STRENGTH)  # A β that the user started lower is not pushed up.
        self.strength.fill_(max(min(start * math.exp(move), limit), floor))
        self.validation_loss.fill_(held_out)

    def _weight_of_a_validation(self, batches: float) -> float:
        """One that comes soon after the last says little that is new, and a rare one has to do the work of several."""
        low, high = self._USUAL_BATCHES
        return batches / low if batches < low else min(max(batches / high, 1), self._MAX_WEIGHT)

    def _over_ranks(self, validation_loss: float | Tensor) -> float:
        held_out = torch.as_tensor(validation_loss, dtype=self.strength.dtype, device="cpu").detach().reshape(())
        held_out = held_out.to(self.strength.device, copy=True)
        average_over_ranks([held_out])
        if not math.isfinite(value := held_out.item()):
            raise ValueError(f"validation_loss must be finite, got {value}.")
        return value

    def _is_lagging(self, training_loss: float, held_out: float) -> bool:
        """Whether a validation that is worse than the first batch may only show stale running statistics."""
        early = self.has_batch_norm and self.batches < self._BATCH_NORM_LAG
        return bool(early and held_out > self.initial_loss and training_loss > self.initial_loss / 2)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        kept = 1 - 1 / self._MEMORY
        with torch.inference_mode(False):
            self._constants = self.totals.new_tensor([[1, 0, 0], [0, 1, 1], [kept, kept, 1]])
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._started = False


def _relative_gap(higher: float, lower: float) -> float:
    """About the logarithm of their ratio, and defined for negative losses too."""
    return (higher - lower) / max((abs(higher) + abs(lower)) / 2, 1e-30)
