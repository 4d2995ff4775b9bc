"""The loss: task loss + β · rate, with the rate reduced exactly as the task loss is."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from .._utils import checks
from .._utils.names import match_name
from .._utils.nested import logits_of
from .._utils.ranks import average_over_ranks, distributed
from ..attaching import lora
from ..attaching.placing import MAP
from ..attaching.tracking import require_bottlenecks, track
from ..layers.priors import Prior
from ..rates import internals, lookup
from ..rates.losses import LossWatch, Terms, declared_task
from ..rates.reading import Charge, Reading, total
from ..rates.record import Layer
from ..rates.tracker import DATA_PARALLEL, add_tracker
from .collapse import CollapseWatch
from .relative import AutoBeta, DefaultBeta
from .schedules import Observation, Schedule

Beta = float | Schedule | None
Count = Tensor | int

_REDUCTIONS = "mean", "batchmean", "sum", "none"
_LEAST_RATE = 1e-12
_OWN_ATTRIBUTES = "criterion", "schedules", "model", "training", "free_nats", "task_loss", "rate", "counts"


class _Site(NamedTuple):
    """What one layer passed in a batch."""

    number: int  # Its place among the sites. Older compilers cannot use the layer itself as a key.
    layer: Layer
    nats: Tensor
    charges: list[Charge]

    def scalars(self) -> Count:
        scalars = _at_least_one(total(charge.positions() for charge in self.charges) * self.layer.out_features)
        return scalars.to(self.nats.device) if isinstance(scalars, Tensor) else scalars


class InformationPenalty(nn.Module):
    """Wraps a loss, and adds β times the rate of the output that it is given.

    That is eq. 58 of [Vera et al. (2023)](https://arxiv.org/abs/2010.11642). The batch's nats are divided by the same
    count as the loss, and ignored targets are not charged. Like an optimizer, build it once the model is complete.
    Attributes that it lacks are those of the wrapped loss.

    Args:
        criterion: A loss module or function. None will do if you only call `penalty`.
        model: The model whose bottlenecks are charged. It does not become a submodule.
        beta: The price of one nat: a number, a schedule, or a dict with one of these for each layer name. Without it,
            each layer gets a low price that fits its size and the scale of the loss.
        form: "linear" charges the rate R. "sqrt" charges (√(1 + R) − 1) · log n / √n, the scale of the paper's bound.
        dataset_size: The n of the square-root form.
        free_nats: A mean rate up to this is not charged.
        reduction: How `criterion` reduces, if it is a function that sums and does not show it.

    Attributes:
        task_loss: The last call's mean loss without the penalty, detached.
        rate: The last call's mean rate in nats for each example, detached.
        counts: The numbers of examples and of loss terms that those two are the means of.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> criterion = mireg.InformationPenalty(nn.CrossEntropyLoss(), model, beta=0.01)
        >>> loss = criterion(model(torch.randn(8, 4)), torch.randint(3, (8,)))
        >>> bool(torch.isclose(loss, criterion.task_loss + 0.01 * criterion.rate))
        True
    """

    def __init__(
        self,
        criterion: Callable[..., Tensor] | None,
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
        self.task_loss: Tensor | None = None
        self.rate: Tensor | None = None
        self.counts: tuple[Count, Count] = 0, 0
        # As a child, the model would appear twice in the state dict of a module that holds both.
        vars(self)["model"] = model
        self._names = list(beta) if isinstance(beta, Mapping) else None
        self._named_layers: list[Layer] = []  # With a dict of β, the layer of each schedule.
        self._assign_schedules()
        self.schedules = nn.ModuleList(map(_as_schedule, beta.values() if isinstance(beta, Mapping) else [beta]))
        self._watch = CollapseWatch()
        self._prepare_schedules()
        self._declare(declared_task(criterion))
        self.criterion = criterion  # Last, because attributes are passed through to it from here on.

    @property
    def beta(self) -> float | dict[str, float]:
        """The current β, at the last layer if the layers differ. Assign a number to fix it."""
        values = [float(f"{beta.item():.6g}") for beta in self.betas().values()]
        return values[0] if self._names is None else dict(zip(self._names, values, strict=True))

    def betas(self) -> dict[str, Tensor]:
        """β under the names that it is logged with: "beta", or "beta/<layer>" for each layer."""
        names = ["beta"] if self._names is None else [f"beta/{name}" for name in self._names]
        return {name: schedule.beta for name, schedule in zip(names, self._schedules(), strict=True)}

    def forward(self, output: Any, target: Any, *args: Any, mask: Tensor | None = None, **kwargs: Any) -> Tensor:
        """The wrapped loss plus the penalty. `mask` is as in `mireg.rate`, and other arguments go to the loss."""
        if self.criterion is None:
            raise TypeError("This InformationPenalty wraps no loss. Add `criterion.penalty(output)` to your own.")
        logits = logits_of(output)
        # torch's own losses take one tensor. Any other loss sees the output as it is.
        takes_logits = getattr(self.criterion, "__module__", "").startswith("torch.nn.")
        watch = LossWatch()
        loss = watch.run(self.criterion, logits if takes_logits else output, target, *args, **kwargs)
        terms = watch.terms(self.criterion, logits, target, loss, self._reduction)
        self._declare(terms.task)
        needs_plain_loss = any(isinstance(schedule, AutoBeta) for schedule in self.schedules)
        plain_share = watch.plain_share(self.criterion, logits, target) if needs_plain_loss else None
        return loss + self._penalty(terms, mask, loss, plain_share, watch.share_of_chance)

    def penalty(
        self, output: Any, *, mask: Tensor | None = None, task_loss: Tensor | None = None, count: Count | None = None
    ) -> Tensor:
        """The added term alone, for a model that computes its own mean loss.

        Args:
            output: What the model returned.
            mask: As in `mireg.rate`.
            task_loss: That loss, unless the output has it under "loss". `AutoBeta` needs it. Without it, the default β
                takes the loss to be about one nat.
            count: The number of terms that the loss averages. By default it is the number of labels that a
                transformers model was given, or else that of the head's predictions: examples, tokens or pixels.
        """
        if task_loss is None and isinstance(output, Mapping):
            task_loss = output.get("loss")
        if task_loss is None and any(isinstance(schedule, AutoBeta) for schedule in self.schedules):
            raise ValueError("AutoBeta compares the training loss with the validation loss. Pass `task_loss=`.")
        terms = _terms_of_an_own_loss(logits_of(output), count)
        return self._penalty(terms, mask, task_loss, None, lambda: None)

    def step(self, validation_loss: float | Tensor | None = None) -> None:
        """Advance the schedule, on every rank.

        Call it after each optimizer step for `Warmup` and `TargetRate`, and after each validation, with the mean
        task loss, for `AutoBeta`. A loop that does both suits every schedule.
        """
        if self.rate is None:  # No batch has shown the device yet, and the model may have moved.
            self._prepare_schedules()
        for schedule in self._schedules():
            schedule.step(validation_loss)

    def _penalty(
        self,
        terms: Terms,
        mask: Tensor | None,
        loss: Tensor | None,
        plain_share: Tensor | None,
        share_of_chance: Callable[[], Tensor | None],
    ) -> Tensor:
        reading = Reading(terms.logits, mask, terms.counted, self.model)
        reading.require_gradient()
        sites = _sites(reading)
        counts = reading.examples(), terms.number(reading)
        examples, count = map(_at_least_one, counts)
        training = torch.is_grad_enabled() and any(call.training for call, _ in reading.charges)
        stateful = training and not internals.transforming()
        batch = _observation(sites, examples, loss, count if terms.reduction != "mean" else None, plain_share)
        batch = self._record(reading, batch, counts, training)
        prices = {}
        for index, group in self._groups(sites).items():
            prices.update(self._prices(self._schedules()[index], group, batch, examples, count, stateful))
        if stateful and not torch.compiler.is_compiling():
            self._watch.observe(
                lambda: torch.stack([site.nats.detach() for site in sites]).min() / count, share_of_chance
            )
        if terms.reduction == "none":
            assert loss is not None
            costs = total(prices[site.number] * reading.rates([site.layer]) for site in sites)
            penalty = _shared_among_terms(reading, costs, terms, loss.shape)
        else:
            penalty = total(prices[site.number] * site.nats for site in sites)
            penalty = penalty / count if terms.reduction == "mean" else penalty
        return _refusing_silent_training(penalty, reading)

    def _record(self, reading: Reading, batch: Observation, counts: tuple[Count, Count], training: bool) -> Observation:
        """Keep the batch's means for logging, and update the priors. Return the means as all ranks see them."""
        if internals.transforming():  # Its tensors must not outlive the transform.
            return batch
        self.rate = batch.rate
        self.task_loss = batch.loss
        self.counts = counts
        if not training:
            return batch
        reading.update_priors()
        record = reading.records[0]
        batch = batch._replace(repeated=self._watch in record.readers)
        record.readers.append(self._watch)
        return self._synchronized(batch) if distributed() else batch

    def _synchronized(self, batch: Observation) -> Observation:
        """Average the losses and the running moments over the ranks, in one collective whichever layers ran."""
        priors = [layer.prior for layer in add_tracker(self.model).layers if isinstance(layer.prior, Prior)]
        shared = [buffer for prior in priors if prior.kind == "marginal" for buffer in prior.buffers()]
        if batch.loss is None or batch.plain_loss is None or not any(each.relative for each in self._schedules()):
            average_over_ranks(shared)
            return batch
        losses = torch.stack([batch.loss, batch.plain_loss])
        average_over_ranks([losses, *shared])
        return batch._replace(loss=losses[0], plain_loss=losses[1])

    def _prices(
        self, schedule: Schedule, sites: list[_Site], batch: Observation, examples: Count, count: Count, stateful: bool
    ) -> dict[int, Tensor]:
        """The price of a nat at each of one schedule's sites."""
        if schedule.beta.device != batch.rate.device and not torch.compiler.is_compiling():
            schedule.to(batch.rate.device)
        if self._names is not None:
            batch = batch._replace(rate=total(site.nats.detach() for site in sites) / examples)
        if stateful:
            schedule.observe(batch)
        elif not internals.transforming():
            schedule.observe_validation(batch)
        last_scalars = sites[-1].scalars() if schedule.relative else 1
        sharing = len(sites) if schedule.shared else 1
        beta = schedule.price(batch, count / (last_scalars * sharing) if schedule.relative else 1, stateful)
        if self.free_nats or self._sqrt_scale is not None:
            rate = total(site.nats for site in sites) / examples
            beta = beta * self._charged(rate) / rate.clamp_min(_LEAST_RATE)
        prices = {site.number: beta for site in sites}
        if schedule.relative:
            prices.update({site.number: beta * (last_scalars / site.scalars()) for site in sites[:-1]})
        return prices

    def _charged(self, rate: Tensor) -> Tensor:
        if self.free_nats:
            rate = (rate - self.free_nats).relu()
        return rate if self._sqrt_scale is None else ((1 + rate).sqrt() - 1) * self._sqrt_scale

    def _groups(self, sites: list[_Site]) -> dict[int, list[_Site]]:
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
            if isinstance(schedule, DefaultBeta):
                schedule.expect(layers[-1].out_features)
            if isinstance(schedule, AutoBeta):
                schedule.has_batch_norm = any(
                    getattr(each, "track_running_stats", False) for each in self.model.modules()
                )

    def _declare(self, task: str | None) -> None:
        """Tell `predict` what the outputs mean."""
        if task is not None and not torch.compiler.is_compiling():
            add_tracker(self.model).task = task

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
            self.schedules[0] = Schedule(value).to(current.beta.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # A run that was saved with a plain number goes on with it. In format 1, the default was one.
        for index, schedule in enumerate(self._schedules()):
            keys = [key for key in state_dict if key.startswith(f"{prefix}schedules.{index}.")]
            if type(schedule) is DefaultBeta and len(keys) == 1:
                self.schedules[index] = Schedule(0.0).to(schedule.beta.device)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_arguments(criterion: Any, model: nn.Module, form: str, free_nats: float, reduction: str | None) -> None:
    if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
        raise TypeError(f"The criterion must be a loss such as `nn.CrossEntropyLoss()`, got {criterion!r}.")
    layers = require_bottlenecks(model)
    if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
        raise ValueError(DATA_PARALLEL)
    maps = [name + MAP for name, layer in layers.items() if layer.attachment and layer.latent_features is not None]
    lora.check_not_bypassed(model, list(layers))
    lora.check_saved(model, [*layers, *maps])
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


def _terms_of_an_own_loss(logits: Tensor, count: Count | None) -> Terms:
    output = lookup.as_output(logits)
    labels = None if output is None else output.record.host_labels
    counted = None
    if labels is not None:
        count = labels[1] if count is None else count
        if labels[0] is not None and labels[0].shape == logits.shape[:-1]:
            counted = labels[0].unsqueeze(-1)
    return Terms(logits, counted, count, "mean", per_prediction=True)


def _sites(reading: Reading) -> list[_Site]:
    layers: list[Layer] = []
    charges: list[list[Charge]] = []
    for charge in reading.charges:
        if charge.call.layer not in layers:
            layers.append(charge.call.layer)
            charges.append([])
        charges[layers.index(charge.call.layer)].append(charge)
    sites = []
    for number, layer in enumerate(layers):
        nats = total(charge.kl().sum() for charge in charges[number])
        sites.append(_Site(number, layer, nats.to(reading.logits.device), charges[number]))
    return sites


def _observation(
    sites: list[_Site], examples: Count, loss: Tensor | None, summed_terms: Count | None, plain_share: Tensor | None
) -> Observation:
    rate = total(site.nats.detach() for site in sites) / examples
    if loss is None:
        return Observation(rate, None, None)
    loss = loss.detach().float().to(rate.device)
    loss = loss if summed_terms is None else loss.sum() / summed_terms
    return Observation(rate, loss, loss if plain_share is None else loss * plain_share)


def _shared_among_terms(reading: Reading, costs: Tensor, terms: Terms, shape: torch.Size) -> Tensor:
    """Each example's penalty, shared evenly among its terms that count. Their sum is the "sum" reduction."""
    owners = reading.example_of_each_row().to(costs.device)
    if not len(owners):
        return costs.new_zeros(shape)
    if shape.numel() % len(owners) or (shape[0] != len(owners) and len(shape) > 1):
        raise ValueError(
            f"Cannot share out the rates of {len(owners)} rows over a loss of shape {tuple(shape)}. "
            "Compute that loss yourself, and add `criterion.penalty(output)` to its mean."
        )
    counts = terms.counted is not None and terms.counted.numel() == shape.numel()
    weights = cast(Tensor, terms.counted).to(costs) if counts else costs.new_ones(shape)
    weights = weights.reshape(len(owners), -1)
    terms_of_each = torch.zeros_like(costs).index_add(0, owners, weights.sum(1))
    return ((costs / terms_of_each.clamp_min(1))[owners, None] * weights).view(shape)


def _at_least_one(count: Count) -> Count:
    return count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1)


def _refusing_silent_training(penalty: Tensor, reading: Reading) -> Tensor:
    """Without noise the rate is free, and training would drive it to zero. Evaluating the loss is fine."""
    if not torch.is_grad_enabled() or internals.transforming():
        return penalty
    for call, _ in reading.charges:
        if call.silent_by_default and call.differentiable:
            trained = next((weight for weight in call.layer.parameters() if weight.requires_grad), None)
            if trained is not None:
                return penalty + _RefuseGradient.apply(trained, call.layer.name).to(penalty)
    return penalty


class _RefuseGradient(torch.autograd.Function):
    """Zero. Its backward runs only if the layer's weights get a gradient, so gradients of the input still work."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, name: str) -> Tensor:
        ctx.layer_name = name
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError(
            f"{ctx.layer_name!r} is in eval mode, so it added no noise, and its rate would cost nothing to train away. "
            "Call `model.train()`, or `layer.train()` for each of `mireg.bottlenecks(model).values()`."
        )
