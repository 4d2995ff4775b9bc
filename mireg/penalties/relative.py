"""A β that the user did not choose: it fits each site's size and the loss's scale.

At its optimum, a price β makes noise that adds about β / 2 to the loss for each scalar of the code that stays in use.
So with β = strength · loss / scalars, the noise of a site adds at most about strength / 2 of the loss, at any site.
"""

import math

import torch
from torch import Tensor

from .._utils import checks
from .._utils.ranks import average_over_ranks
from .schedules import Observation, Schedule, StepReminder


class DefaultBeta(Schedule):
    """A small and constant strength, against a running mean of the training loss. The sites share it."""

    relative = True
    shared = True
    STRENGTH = 0.02
    _MEMORY = 10  # In batches.

    strength: Tensor
    scale: Tensor
    batches: Tensor

    def __init__(self) -> None:
        super().__init__(math.nan)
        self.add_state("strength", self.STRENGTH)
        self.add_state("scale", 1)  # The size of the loss. Until one is seen, it is taken to be one nat.
        self.add_state("batches", 0)

    def expect(self, scalars: int) -> None:
        """Give β a value to show until the first batch."""
        self.beta.copy_(torch.where(self.beta.isnan(), self.strength / scalars, self.beta))

    def observe(self, batch: Observation) -> None:
        if batch.loss is not None and not batch.repeated:
            _add_to_mean(self.scale, self.batches, batch.loss.abs(), self._MEMORY)

    def price(self, batch: Observation, terms_per_scalar: Tensor | float, training: bool) -> Tensor:
        scale = self.scale
        if batch.loss is not None and not training:
            scale = torch.where(self.batches > 0, scale, batch.loss.abs())
        beta_per_strength = scale * terms_per_scalar
        beta = self._strength(beta_per_strength, training) * beta_per_strength
        if training:
            self.beta.copy_(beta)
        return beta

    def _strength(self, beta_per_strength: Tensor, training: bool) -> Tensor:
        return self.strength


class AutoBeta(DefaultBeta):
    """Steer β from the validation loss. Call `criterion.step(validation_loss)` after each validation.

    β starts low. It rises while the validation loss is more than about 20% above the training loss, which includes
    the noise, and falls while it is not. Each layer is priced for its size, and the scale of the loss does not matter.

    Pass the mean loss without the penalty. Leave class weights, label smoothing and mixup out of it, or else take it
    from `criterion.task_loss`.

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

    shared = False  # It sees the noise of all the sites in the training loss.
    STRENGTH = 0.05  # Where it starts, and where a rise starts from if it has fallen further.
    _LEAST_STRENGTH = 0.001
    # The limit grows with what the model has gained on the validation set. A penalty that outweighs that gain pulls
    # the backbone apart, whatever the gap is.
    _LIMIT_FOR_A_GAIN = 4.0
    _LIMITS = 1.0, 30.0
    _TOLERATED_GAP = 0.2  # In the logarithm of the validation loss over the training loss.
    _GAIN = 3.0
    _MAX_RISE = 1.5  # Of the strength's logarithm, at one validation.
    _MAX_FALL = 0.7
    _USUAL_BATCHES = 8, 50  # Between two validations.
    _MAX_WEIGHT = 2.5
    _RELIEF = 0.99  # For each batch on which the training loss is above the validation loss.
    _TRAINING_MEMORY = 100
    _BATCH_NORM_LAG = 50  # Batches until running statistics describe the new data.
    _PATIENCE = 50_000

    training_loss: Tensor
    recent: Tensor
    latest_loss: Tensor
    initial_loss: Tensor
    validation_loss: Tensor

    def __init__(self, *, beta: float | None = None, max_beta: float | None = None) -> None:
        for name, value in {"beta": beta, "max_beta": max_beta}.items():
            if value is not None:
                checks.positive(name, value)
        super().__init__()
        self.max_beta = max_beta
        #: Whether the model has running statistics. The criterion sets it.
        self.has_batch_norm = False
        if beta is not None:
            self._start_from(beta)
        self.add_state("training_loss", 0)  # The mean plain loss since the last validation,
        self.add_state("recent", 0)  # and the number of batches in it.
        self.add_state("latest_loss", 0)
        self.add_state("initial_loss", math.nan)
        self.add_state("validation_loss", math.nan)
        self._validation_batches: list[Tensor] = []
        self._reminder = StepReminder(
            self._PATIENCE,
            "AutoBeta was never stepped, so nothing steered β. "
            "Call `criterion.step(validation_loss)` after each validation.",
        )

    def _start_from(self, beta: float | Tensor) -> None:
        """The next batch shows which strength this β stands for."""
        self.beta.fill_(beta)
        self.strength.fill_(math.nan)

    def observe(self, batch: Observation) -> None:
        assert batch.loss is not None and batch.plain_loss is not None
        loss = batch.plain_loss.abs()
        if batch.repeated:
            # Mixup is often written as two losses on one output. The lower one is for the label that dominates.
            gain = (self.latest_loss - loss).clamp_min(0).nan_to_num(0, 0, 0)
            self.training_loss.sub_(gain / self.recent.clamp(1, self._TRAINING_MEMORY))
            self.latest_loss.sub_(gain)
            return
        self.latest_loss.copy_(loss)
        _add_to_mean(self.training_loss, self.recent, loss, self._TRAINING_MEMORY)
        _add_to_mean(self.scale, self.batches, batch.loss.abs(), self._MEMORY)
        self.initial_loss.copy_(torch.where(self.initial_loss.isfinite(), self.initial_loss, loss))
        # The training loss itself rises with β, so it is a steady scale only until there is a validation loss.
        self.scale.copy_(torch.where(self.validation_loss.isnan(), self.scale, self.validation_loss))
        # A rise that went too far is taken back at once, however long it is until the next validation.
        too_noisy = (self.training_loss > self.validation_loss) & (self.recent > self._TRAINING_MEMORY)
        self.strength.copy_(
            torch.where(too_noisy, self._at_least_the_floor(self.strength * self._RELIEF), self.strength)
        )
        self._reminder.count_batch()
        if not torch.compiler.is_compiling():
            self._validation_batches = []

    def observe_validation(self, batch: Observation) -> None:
        if batch.loss is not None and batch.plain_loss is not None and not torch.compiler.is_compiling():
            losses = torch.stack([batch.loss, batch.plain_loss, torch.ones_like(batch.loss)])
            self._validation_batches = [sum(self._validation_batches, torch.where(losses.sum().isfinite(), losses, 0))]

    def _strength(self, beta_per_strength: Tensor, training: bool) -> Tensor:
        strength = torch.where(self.strength.isfinite(), self.strength, self.beta / beta_per_strength)
        if self.max_beta is not None:
            strength = strength.minimum(self.max_beta / beta_per_strength)
        if training:
            self.strength.copy_(strength)
        return strength.nan_to_num(0, 0, 0)

    def step(self, validation_loss: float | Tensor | None) -> None:
        if validation_loss is None:
            return  # So that a loop may step every kind of schedule after each batch.
        held_out = self._comparable(validation_loss)
        self._reminder.dismiss()
        recent = self.recent.item()
        if not recent or self._is_lagging(held_out):
            self.recent.zero_()
            return
        gap = (held_out / self.training_loss).log().nan_to_num().item() - self._TOLERATED_GAP
        move = min(max(self._GAIN * gap, -self._MAX_FALL), self._MAX_RISE) * self._weight_of_a_validation(recent)
        limit = (self._LIMIT_FOR_A_GAIN * (self.initial_loss / held_out - 1)).nan_to_num().clamp(*self._LIMITS)
        start = self.strength.clamp_min(self.STRENGTH) if move > 0 else self.strength
        strength = self._at_least_the_floor((start * math.exp(move)).minimum(limit))
        beta = self.beta * strength / self.strength * held_out / self.scale  # Exact again from the next batch on.
        self.beta.copy_(torch.where(beta.isfinite(), beta, self.beta).clamp_max(self.max_beta or math.inf))
        self.strength.copy_(strength)
        self.validation_loss.copy_(held_out)
        self.scale.copy_(held_out)
        self.recent.zero_()

    def _weight_of_a_validation(self, batches: float) -> float:
        """One that comes soon after the last says little that is new, and a rare one has to do the work of several."""
        low, high = self._USUAL_BATCHES
        return batches / low if batches < low else min(max(batches / high, 1), self._MAX_WEIGHT)

    def _comparable(self, validation_loss: float | Tensor) -> Tensor:
        """The mean over the ranks, without weights and smoothing if it came from the criterion itself."""
        held_out = torch.as_tensor(validation_loss, dtype=self.beta.dtype, device="cpu").detach().reshape(())
        held_out = held_out.to(self.beta.device, copy=True)
        seen = sum(self._validation_batches, self.beta.new_zeros(3))
        self._validation_batches = []
        average_over_ranks([held_out, seen])
        checks.non_negative("validation_loss", held_out.item())
        as_trained, plain = seen[:2] / seen[2]
        is_as_trained = (held_out - as_trained).abs() < (held_out - plain).abs()
        return torch.where(is_as_trained, held_out * plain / as_trained, held_out)

    def _is_lagging(self, held_out: Tensor) -> bool:
        """Whether a validation that is worse than the first batch may only show stale running statistics."""
        early = self.has_batch_norm and self.batches < self._BATCH_NORM_LAG
        return bool(early and held_out > self.initial_loss and self.training_loss > self.initial_loss / 2)

    def _at_least_the_floor(self, strength: Tensor) -> Tensor:
        # A β that the user started below the least strength is not pushed up to it.
        return strength.maximum(self.strength.clamp_max(self._LEAST_STRENGTH))

    def migrate(self, saved: dict[str, Tensor]) -> dict[str, Tensor]:
        if "opening" not in saved:
            return saved
        # Format 1 held β itself, and the sums of the batches, their rates and their losses since the last validation.
        batches, _, loss = saved["totals"]
        fresh = AutoBeta(beta=saved["beta"].item()).state_dict()
        return {**fresh, "recent": batches, "training_loss": loss / batches.clamp_min(1)}


def _add_to_mean(mean: Tensor, count: Tensor, value: Tensor, memory: int) -> None:
    """A plain mean at first, and later a running one over about `memory` values. It skips what is not finite."""
    finite = value < math.inf
    count.add_(finite)
    mean.copy_(torch.where(finite, mean.lerp(value.to(mean.dtype), count.clamp_max(memory).reciprocal_()), mean))
