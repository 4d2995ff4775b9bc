"""The loss: task loss + β · rate."""

import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from . import checks, masks
from .collapse import CollapseWatch
from .layers import StochasticBottleneck
from .priors import Prior
from .rates import Batch
from .runtime import average_over_ranks, distributed
from .schedules import AutoBeta, Schedule
from .tracking import match_name, require_bottlenecks, track, tracker_of

Beta = float | Schedule

_REDUCTIONS = "mean", "batchmean", "sum", "none"


class InformationPenalty(nn.Module):
    """Wraps a loss, and adds β times the rate of the output that it is given (eq. 58).

    The penalty follows the loss's `reduction` and `ignore_index`. Like an optimizer, build it once the model is
    complete.

    Args:
        criterion: A loss module or function. None will do if you only call `penalty`.
        model: The model whose bottlenecks are charged. It does not become a submodule.
        beta: A number, a schedule, or a dict with one of these for each layer name.
        form: "linear" charges the rate R. "sqrt" charges (√(1 + R) − 1) · log n / √n, the scale of the paper's bound.
        dataset_size: The n of the square-root form.
        free_nats: A mean rate up to this is not charged.
        reduction: How `criterion` reduces, if it is a function that sums and does not show it.

    Attributes:
        task_loss: The last call's mean loss without the penalty, detached.
        rate: The last call's mean rate in nats, detached.
    """

    def __init__(
        self,
        criterion: Callable[..., Tensor] | None,
        model: nn.Module,
        beta: Beta | Mapping[str, Beta] = 1e-3,
        *,
        form: str = "linear",
        dataset_size: int | None = None,
        free_nats: float = 0.0,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
            raise TypeError(f"The criterion must be a loss such as `nn.CrossEntropyLoss()`, got {criterion!r}.")
        layers = require_bottlenecks(model)
        checks.one_of("form", form, ("linear", "sqrt"))
        checks.non_negative("free_nats", free_nats)
        if reduction is not None:
            checks.one_of("reduction", reduction, _REDUCTIONS)
        self._sqrt_scale = None
        if form == "sqrt":
            checks.count('With form="sqrt", dataset_size', dataset_size, least=2)
            self._sqrt_scale = math.log(cast(int, dataset_size)) / math.sqrt(cast(int, dataset_size))
        self.criterion, self.free_nats, self.reduction = criterion, free_nats, reduction
        self.task_loss: Tensor | None = None
        self.rate: Tensor | None = None
        # As a child, the model would appear twice in the state dict of a module that holds both.
        vars(self)["model"] = model
        self._names = list(beta) if isinstance(beta, Mapping) else None
        self._groups = [[]] if self._names is None else _groups(self._names, layers)
        betas = beta.values() if isinstance(beta, Mapping) else [beta]
        self.schedules = nn.ModuleList(each if isinstance(each, Schedule) else Schedule(each) for each in betas)
        weight = next(model.parameters(), None)
        if weight is not None and not weight.is_meta:
            self.schedules.to(weight.device)
        self._watch = CollapseWatch()
        self._tracker = tracker_of(track(model))

    @property
    def beta(self) -> float | dict[str, float]:
        """The current β. Assign a number to change a single fixed one."""
        values = [float(f"{schedule.beta.item():.6g}") for schedule in self._schedules()]
        return values[0] if self._names is None else dict(zip(self._names, values, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        # Not a property setter: nn.Module would go around one, and quietly keep a schedule as an unused child.
        if name != "beta":
            return super().__setattr__(name, value)
        if self._names is not None or type(self.schedules[0]) is not Schedule or isinstance(value, (Schedule, Mapping)):
            raise ValueError("Only a fixed β can be set, to a number. Build a new InformationPenalty for any other.")
        checks.non_negative("beta", value)
        self._schedules()[0].beta.fill_(value)

    def forward(self, output: Any, target: Any, *args: Any, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        """The wrapped loss plus the penalty. `mask` is as in `mireg.rate`, and other arguments go to the loss."""
        if self.criterion is None:
            raise TypeError("This InformationPenalty wraps no loss. Add `criterion.penalty(output)` to your own.")
        labels = masks.labelled(target, self._setting("ignore_index", kwargs, -100))
        batch = self._batch(output, mask, labels)
        # torch's own losses take one tensor. Any other loss sees the output as it is.
        plain = getattr(self.criterion, "__module__", "").startswith("torch.nn.")
        loss = self.criterion(batch.logits if plain else output, target, *args, **kwargs)
        reduction = "none" if loss.ndim else self.reduction or self._setting("reduction", kwargs, "mean")
        if reduction != "none":
            return loss + self._charge(batch, loss, reduction)
        if loss.numel() % max(batch.examples, 1):
            raise ValueError(f"Cannot share out {batch.examples} rates over a loss of shape {tuple(loss.shape)}.")
        # An example's penalty is shared among its terms, so that their sum is the "sum" reduction.
        terms = labels if labels is not None and labels.numel() == loss.numel() else torch.ones_like(loss)
        terms = terms.reshape(batch.examples, loss.numel() // max(batch.examples, 1))
        shares = terms / terms.sum(1, keepdim=True).clamp_min(1)
        return loss + (self._charge(batch, loss.sum(), "none").unsqueeze(1) * shares).view(loss.shape)

    def penalty(self, output: Any, *, mask: Tensor | None = None, task_loss: Tensor | None = None) -> Tensor:
        """The added term alone, averaged over the batch, for a model that computes its own loss.

        `AutoBeta` needs to see that loss. Pass it as `task_loss`, unless the output has it under "loss".
        """
        if task_loss is None and isinstance(output, Mapping):
            task_loss = output.get("loss")
        if task_loss is None and any(isinstance(schedule, AutoBeta) for schedule in self.schedules):
            raise ValueError("AutoBeta compares the training loss with the validation loss. Pass `task_loss=`.")
        return self._charge(self._batch(output, mask, None), task_loss, "mean")

    def step(self, validation_loss: float | Tensor | None = None) -> None:
        """Advance the schedule, on every rank.

        Call it after each optimizer step for `Warmup` and `TargetRate`, and after each validation, with the mean
        task loss, for `AutoBeta`. A loop that does both suits every schedule.
        """
        for schedule in self._schedules():
            schedule.step(validation_loss)

    def betas(self) -> dict[str, Tensor]:
        """β under the names that it is logged with: "beta", or "beta/<layer>" for each layer."""
        names = ["beta"] if self._names is None else [f"beta/{name}" for name in self._names]
        return {name: schedule.beta for name, schedule in zip(names, self._schedules(), strict=True)}

    def _schedules(self) -> list[Schedule]:
        return cast(list[Schedule], list(self.schedules))

    def _setting(self, name: str, kwargs: dict[str, Any], default: Any) -> Any:
        """A setting of the wrapped loss: from this call, a `functools.partial`, or a loss module."""
        keywords = {**getattr(self.criterion, "keywords", {}), **kwargs}
        return keywords[name] if name in keywords else getattr(self.criterion, name, default)

    def _batch(self, output: Any, mask: Tensor | None, labels: Tensor | None) -> Batch:
        batch = Batch(output, mask, labels, self._tracker.layers)
        batch.require_gradient()
        return batch

    def _charge(self, batch: Batch, loss: Tensor | None, reduction: str) -> Tensor:
        kept = batch.kept()
        examples = max(batch.examples, 1) if kept is None else kept.sum().clamp_min(1)
        if loss is not None:
            loss = loss.detach().float()
            loss = loss / examples if reduction in ("sum", "none") else loss
        if self._names is not None and len(self._names) != len(self._tracker.layers):
            raise RuntimeError("A bottleneck was attached after this dict of β was given. Build a new penalty.")
        training = torch.is_grad_enabled() and any(call.training for call, _ in batch.charges)
        costs, means = [], []
        for schedule, group in zip(self._schedules(), self._groups, strict=True):
            rates = batch.rates(group, learn=True)
            mean = rates.sum() / examples
            if schedule.beta.device != mean.device and not torch.compiler.is_compiling():
                schedule.to(mean.device)
            means.append(mean.detach())
            if training:
                schedule.observe(means[-1], loss)
            cost = self._shape(mean)
            if reduction == "sum":
                cost = cost * examples
            elif reduction == "none":
                cost = rates if cost is mean else cost * (torch.ones_like(rates) if kept is None else kept)
            costs.append(cost * schedule.beta.clone())  # A step before the backward must not change it.
        rate = sum(means[1:], means[0])
        self.rate, self.task_loss = rate, loss
        if training:
            self._synchronize_priors()
            if loss is not None and not torch.compiler.is_compiling():
                self._watch.observe(batch.logits, rate, loss)
        return sum(costs[1:], costs[0])

    def _shape(self, rate: Tensor) -> Tensor:
        if self.free_nats:
            rate = (rate - self.free_nats).relu()
        return rate if self._sqrt_scale is None else ((1 + rate).sqrt() - 1) * self._sqrt_scale

    def _synchronize_priors(self) -> None:
        """Average the running moments over the ranks, in one collective whichever layers ran."""
        if not distributed():
            return
        priors = [layer.prior for layer in self._tracker.layers if isinstance(layer.prior, Prior)]
        if buffers := [buffer for prior in priors if prior.kind == "marginal" for buffer in prior.buffers()]:
            flat = average_over_ranks(torch.cat([buffer.flatten() for buffer in buffers]))
            for buffer, values in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(values.view_as(buffer))


def _groups(queries: list[str], layers: dict[str, StochasticBottleneck]) -> list[list[nn.Module]]:
    names = [match_name(query, layers) for query in queries]
    if sorted(names) != sorted(layers):
        raise ValueError(f"A dict of β needs exactly one entry for each of {list(layers)}, got {names}.")
    return [[layers[name]] for name in names]
