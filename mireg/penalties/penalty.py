"""The loss: what `loss + beta * kl.mean()` does by hand."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .._utils import checks
from .._utils.names import match_name
from .._utils.nested import logits_of, map_tensors, tensors
from .._utils.precision import widen
from .._utils.ranks import average_over_ranks, distributed
from ..attaching import lora
from ..attaching.placing import MAP, check_hooks
from ..attaching.tracking import require_bottlenecks, track
from ..layers.priors import Prior
from ..noisy_labels import NoisyLabelLoss
from ..rates import internals, memory
from ..rates.rate import prepare_to_train
from ..rates.reading import Count, Forward, RateError, total
from ..rates.record import Layer
from ..rates.tracker import add_tracker
from . import reductions, versions
from .collapse import CollapseWarning
from .declared import Declared, ignore_index_of, reduction_of
from .finding import DATA_PARALLEL, find_forwards
from .reductions import LossCall, Reduction
from .relative import AutoBeta, DefaultBeta
from .schedules import Schedule
from .sites import Site, at_least_one, sites_of, with_a_fixed_price, with_a_relative_price

Beta = float | Schedule | None

_REDUCTIONS = "mean", "batchmean", "sum", "none"
_LEAST_RATE = 1e-12
_OWN_ATTRIBUTES = "criterion", "schedules", "model", "training", "free_nats", "latest"
_NO_TARGET: Any = object()


class Latest(NamedTuple):
    """What a call of the criterion saw, detached."""

    nats: list[Tensor]
    examples: Count
    loss: Tensor | None
    terms: Count


class InformationPenalty(nn.Module):
    """Wraps a loss, and adds β times the mean rate of the forwards that its input was computed from.

    That is eq. 58 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642). Like dropout, it is off in evaluation:
    without gradients, or with the layers in eval mode, it returns the wrapped loss alone. Like an optimizer, build it
    once the model is complete. Attributes that it lacks are those of the wrapped loss.

    Args:
        criterion: A loss module or function. None will do if you only call `penalty`.
        model: The model whose bottlenecks are charged. It does not become a submodule.
        beta: The price of one nat: a number, a schedule, or a dict with one of these for each layer name. Without it,
            each layer gets a low price that fits its size and the value of the loss.
        form: "linear" charges the rate R. "sqrt" charges (√(1 + R) − 1) · log n / √n, the scale of the paper's bound.
        dataset_size: The n of the square-root form.
        free_nats: A mean rate up to this is not charged.
        reduction: How `criterion` reduces, if it does not declare that. Only a fixed β and `task_loss` need it.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta=0.01)
        >>> loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))
        >>> bool(torch.isclose(loss, criterion.task_loss + 0.01 * criterion.rate))
        True
    """

    def __init__(
        self,
        criterion: Callable[..., Any] | None,
        model: nn.Module,
        beta: Beta | Mapping[str, Beta] = None,
        *,
        form: str = "linear",
        dataset_size: int | None = None,
        free_nats: float = 0.0,
        reduction: str | None = None,
    ) -> None:
        super().__init__()
        _check_arguments(criterion, model, form, free_nats, reduction)
        self._sqrt_scale = _sqrt_scale(dataset_size) if form == "sqrt" else None
        self._reduction = reduction
        self.free_nats = free_nats
        self.latest = Latest([], 0, None, 0)
        # As a child, the model would appear twice in the state dict of a module that holds both.
        vars(self)["model"] = model
        self._names = list(beta) if isinstance(beta, Mapping) else None
        self._named_layers: list[Layer] = []  # With a dict of β, the layer of each schedule.
        self._assign_schedules()
        self.schedules = nn.ModuleList(map(_as_schedule, beta.values() if isinstance(beta, Mapping) else [beta]))
        self._collapse = CollapseWarning()
        self._prepare_schedules()
        layers = list(require_bottlenecks(model).values())
        for schedule in self._schedules():
            if isinstance(schedule, DefaultBeta):  # So that β has a value to show before the first batch.
                schedule.set_unit(schedule.unit[0], 1 / layers[-1].out_features, 1 if self._names else len(layers))
        if criterion is not None:
            add_tracker(model).tasks.add(Declared.by(criterion).task)
        self.criterion = criterion  # Last, because attributes are passed through to it from here on.

    @property
    def beta(self) -> float | dict[str, float]:
        """The current β, at the last layer if the layers differ. Assign a number to fix it."""
        values = [float(f"{beta.item():.6g}") for beta in self.betas().values()]
        return values[0] if self._names is None else dict(zip(self._names, values, strict=True))

    @property
    def task_loss(self) -> Tensor | None:
        """The last call's mean loss without the penalty, detached."""
        return self.latest.loss

    @property
    def rate(self) -> Tensor | None:
        """The last call's mean rate in nats for each example, detached. None if its tensor carried no rate."""
        return total(self.latest.nats) / at_least_one(self.latest.examples) if self.latest.nats else None

    @property
    def counts(self) -> tuple[Count, Count]:
        """The numbers of examples and of loss terms that those two are the means of."""
        return self.latest.examples, self.latest.terms

    def betas(self) -> dict[str, Tensor]:
        """β under the names that it is logged with: "beta", or "beta/<layer>" for each layer."""
        names = ["beta"] if self._names is None else [f"beta/{name}" for name in self._names]
        return {name: schedule.current() for name, schedule in zip(names, self._schedules(), strict=True)}

    def forward(
        self, output: Any, target: Any = _NO_TARGET, *args: Any, mask: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """The wrapped loss plus the penalty. `mask` is as in `mireg.rate`, and other arguments go to the loss."""
        criterion, declared = self.criterion, self._declared
        if criterion is None:
            raise TypeError("This InformationPenalty wraps no loss. Add `criterion.penalty(output)` to your own.")
        args = args if target is _NO_TARGET else (target, *args)
        if mask is not None and declared.takes_mask:
            kwargs["mask"] = mask
        inputs = [logits_of(output)] if declared.takes_logits else _logits_first(output)
        result = criterion(inputs[0] if declared.takes_logits else output, *args, **kwargs)
        loss = result if isinstance(result, Tensor) else _loss_in(result)
        forwards, training = find_forwards(self.model, inputs, list(tensors([args, kwargs] if kwargs else args)))
        declared_reduction = self._reduction or reduction_of(criterion, kwargs)
        call = LossCall(
            inputs[0] if inputs else loss, target, loss, declared_reduction, ignore_index_of(criterion, kwargs)
        )
        reduction = reductions.of_a_wrapped_loss(call, declared, forwards, mask)
        penalized = self._add_penalty(widen(loss), loss, reduction, forwards, training)
        if not training:
            return result
        return penalized if result is loss else map_tensors(lambda each: penalized if each is loss else each, result)

    def penalty(
        self, output: Any, *, mask: Tensor | None = None, task_loss: Tensor | None = None, count: Count | None = None
    ) -> Tensor:
        """The added term alone, for a model that computes its own mean loss. It is zero in evaluation.

        Args:
            output: What the model returned.
            mask: As in `mireg.rate`.
            task_loss: That loss, unless the output is it or has it under "loss". `AutoBeta` needs it. Without it,
                the default β takes the loss to be about one nat.
            count: The number of terms that the loss averages. By default it is the number of labels that a
                transformers model was given, or else that of the head's predictions: examples, tokens or pixels.
        """
        inputs = _logits_first(output)
        if task_loss is None and isinstance(output, Mapping):
            task_loss = output.get("loss")
        if task_loss is None and not inputs[0].ndim:
            task_loss = inputs[0]
        forwards, training = find_forwards(self.model, inputs, [])
        if training and task_loss is None and any(isinstance(schedule, AutoBeta) for schedule in self.schedules):
            raise ValueError("AutoBeta compares the training loss with the validation loss. Pass `task_loss=`.")
        reduction = reductions.of_an_own_loss(forwards, mask, count)
        zero = inputs[0].new_zeros((), dtype=torch.float32)
        return self._add_penalty(zero, None if task_loss is None else task_loss.mean(), reduction, forwards, training)

    def step(self, validation_loss: float | Tensor | None = None) -> None:
        """Advance the schedule, on every rank.

        Call it after each optimizer step for `Warmup` and `TargetRate`, and after each validation, with the mean
        loss, for `AutoBeta`. A loop that does both suits every schedule.
        """
        if not self.latest.nats:  # No batch has shown the device yet, and the model may have moved.
            self._prepare_schedules()
        noisy = self.criterion if isinstance(self.criterion, NoisyLabelLoss) else None
        for schedule in self._schedules():
            if isinstance(schedule, AutoBeta):
                schedule.step(validation_loss, noisy)
            else:
                schedule.step(validation_loss)

    def _add_penalty(
        self, base: Tensor, loss: Tensor | None, reduction: Reduction, forwards: list[Forward], training: bool
    ) -> Tensor:
        """`base` is the loss, or zero."""
        loss = None if loss is None else widen(loss.detach())
        mean_loss = loss.sum() / at_least_one(reduction.terms) if reduction.summed and loss is not None else loss
        examples = total(forward.examples() for forward in forwards) if forwards else 0
        stateful = not internals.transforming()  # A transform's tensors must not outlive it.
        if training:
            prepare_to_train(forwards)
        sites = sites_of(forwards) if training else _sites_for_the_log(forwards)
        if stateful:
            vars(self)["latest"] = Latest([site.nats.detach() for site in sites], examples, mean_loss, reduction.terms)
        if not training:
            return base
        if stateful:
            mean_loss = self._observe(mean_loss, reduction.predictions)
        schedules = self._schedules()
        for index, group in self._groups(sites).items():
            schedule = schedules[index]
            if stateful:
                _show_the_batch(schedule, group, examples, mean_loss, reduction.predictions)
            is_relative = isinstance(schedule, DefaultBeta)
            # A fixed β is copied, because a step may come before the backward pass.
            price = (
                schedule.strength_of_each(len(group)) if isinstance(schedule, DefaultBeta) else schedule.beta.clone()
            )
            if self.free_nats or self._sqrt_scale is not None:
                rate = total(site.nats for site in group) / at_least_one(examples)
                price = price * self._charged(rate) / rate.clamp_min(_LEAST_RATE)
            if is_relative:
                size = torch.ones_like(base) if loss is None else loss.nan_to_num(0, 0, 0).abs_().to(base.device)
                base = with_a_relative_price(base, size, price, group)
            else:
                base = with_a_fixed_price(base, cast(Tensor, price), group, reduction, forwards[0])
        return base

    def _observe(self, loss: Tensor | None, predictions: Count) -> Tensor | None:
        """Return the loss as all ranks see it. They agree on the running moments in the same collective."""
        if not torch.compiler.is_compiling():
            memory.release_spent()
            if not self._collapse.batches:  # The model may have been converted since the criterion was built.
                check_hooks(self.model, require_bottlenecks(self.model))
            if isinstance(self.criterion, NoisyLabelLoss):
                add_tracker(self.model).confusions = self.criterion.channel.confusions
            self._collapse.observe(lambda: torch.stack(self.latest.nats).min() / at_least_one(predictions), loss)
        if not distributed():
            return loss
        priors = [layer.prior for layer in add_tracker(self.model).layers if isinstance(layer.prior, Prior)]
        shared = [buffer for prior in priors if prior.kind == "marginal" for buffer in prior.buffers()]
        if loss is not None and any(isinstance(schedule, DefaultBeta) for schedule in self._schedules()):
            loss = loss.clone()
            shared.insert(0, loss)
        average_over_ranks(shared)
        return loss

    def _charged(self, rate: Tensor) -> Tensor:
        if self.free_nats:
            rate = (rate - self.free_nats).relu()
        return rate if self._sqrt_scale is None else ((1 + rate).sqrt() - 1) * self._sqrt_scale

    def _groups(self, sites: list[Site]) -> dict[int, list[Site]]:
        """The sites by the index of their schedule."""
        if self._names is None:
            return {0: sites}
        if any(site.layer not in self._named_layers for site in sites):  # A layer was replaced or added.
            self._assign_schedules()
        return {self._named_layers.index(site.layer): [site] for site in sites}

    def _assign_schedules(self) -> None:
        layers = require_bottlenecks(self.model)
        if self._names is not None:
            names = [match_name(query, layers) for query in self._names]
            if sorted(names) != sorted(layers):
                raise ValueError(f"A dict of β needs exactly one entry for each of {list(layers)}, got {names}.")
            self._named_layers = [layers[name] for name in names]
        track(self.model)

    def _prepare_schedules(self) -> None:
        """Tell the schedules what they need to know of the model."""
        layers = list(require_bottlenecks(self.model).values())
        weight = next(layers[-1].parameters(), next(self.model.parameters(), None))
        for schedule in self._schedules():
            if weight is not None and not weight.is_meta:
                schedule.to(weight.device)
            if isinstance(schedule, AutoBeta):
                schedule.has_batch_norm = any(
                    getattr(each, "track_running_stats", False) for each in self.model.modules()
                )

    def _schedules(self) -> list[Schedule]:
        return cast(list[Schedule], list(self.schedules))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not self._passes_through(name):
                raise
            return getattr(self.criterion, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Not a property setter: nn.Module would go around one, and quietly keep a schedule as an unused child.
        if name == "beta":
            self._fix_beta(value)
        elif name == "criterion":
            super().__setattr__(name, value)
            self._declared = Declared.by(value)
        elif self._passes_through(name):
            setattr(self.criterion, name, value)
        else:
            super().__setattr__(name, value)

    def _passes_through(self, name: str) -> bool:
        if name.startswith("_") or name in _OWN_ATTRIBUTES:
            return False
        return hasattr(getattr(self, "criterion", None), name)

    def _fix_beta(self, value: Any) -> None:
        current = self._schedules()[0]
        is_fixed = self._names is None and type(current) in (Schedule, DefaultBeta)
        if not is_fixed or isinstance(value, (Schedule, Mapping)):
            raise ValueError("Only a fixed β can be set, to a number. Build a new InformationPenalty for any other.")
        checks.non_negative("beta", value)
        if type(current) is Schedule:
            current.beta.fill_(value)
        else:
            self.schedules[0] = Schedule(value).to(current.current().device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}version"] = torch.tensor(float(versions.VERSION), dtype=torch.float32, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        version = state_dict.pop(f"{prefix}version", None)
        if version is not None and round(version.item()) > versions.VERSION:
            raise ValueError(f"This criterion state has version {round(version.item())}. Upgrade mireg to read it.")
        for index, schedule in enumerate(self._schedules()):
            start = f"{prefix}schedules.{index}."
            saved = {key.removeprefix(start): state_dict.pop(key) for key in list(state_dict) if key.startswith(start)}
            if version is None:
                schedule, saved = versions.migrated(schedule, saved)
            elif type(schedule) is DefaultBeta and list(saved) == ["beta"]:  # A number was assigned to it.
                schedule = Schedule(0.0)
            self.schedules[index] = schedule
            state_dict.update({start + name: value for name, value in saved.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._prepare_schedules()


def _check_arguments(criterion: Any, model: nn.Module, form: str, free_nats: float, reduction: str | None) -> None:
    if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
        raise TypeError(f"The criterion must be a loss such as `nn.CrossEntropyLoss()`, got {criterion!r}.")
    layers = require_bottlenecks(model)
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise ValueError(DATA_PARALLEL)
    maps = [name + MAP for name, layer in layers.items() if layer.attachment and layer.latent_features is not None]
    lora.check_not_bypassed(model, list(layers))
    lora.check_saved(model, [*layers, *maps])
    check_hooks(model, layers)
    checks.one_of("form", form, ("linear", "sqrt"))
    checks.non_negative("free_nats", free_nats)
    if reduction is not None:
        checks.one_of("reduction", reduction, _REDUCTIONS)


def _sqrt_scale(dataset_size: Any) -> float:
    checks.count('With form="sqrt", dataset_size', dataset_size, least=2)
    return math.log(dataset_size) / math.sqrt(dataset_size)


def _as_schedule(beta: Beta) -> Schedule:
    if beta is None:
        return DefaultBeta()
    if isinstance(beta, Schedule):
        return beta
    checks.non_negative("beta", beta)
    return Schedule(float(beta))


def _loss_in(result: Any) -> Tensor:
    """A loss may return its parts too: the total comes first, or is named "loss"."""
    named = result.get("loss") if isinstance(result, Mapping) else result
    for loss in tensors(result if named is None else named):
        return loss
    raise TypeError(f"The wrapped loss must return a tensor, got {type(result).__name__}.")


def _logits_first(output: Any) -> list[Tensor]:
    found = list(tensors(output))
    return found if len(found) < 2 else [logits_of(output), *found]


def _sites_for_the_log(forwards: list[Forward]) -> list[Site]:
    """An old output may have lost its rate, and evaluation goes on without it."""
    try:
        with torch.no_grad():
            return sites_of(forwards) if forwards else []
    except RateError:
        return []


def _show_the_batch(schedule: Schedule, sites: list[Site], examples: Count, loss: Tensor | None, count: Count) -> None:
    last = sites[-1]
    if not torch.compiler.is_compiling() and getattr(schedule, "beta", last.nats).device != last.nats.device:
        schedule.to(last.nats.device)
    loss = None if loss is None else loss.to(last.nats.device)
    if isinstance(schedule, DefaultBeta):
        schedule.set_unit(torch.ones_like(last.nats) if loss is None else loss, count / last.scalars(), len(sites))
    schedule.observe(lambda: total(site.nats.detach() for site in sites) / at_least_one(examples), loss)
