"""One run of a layer: its sample, and its divergence from the prior as that was at the time."""

import weakref
from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, kl_divergence

from .._utils.precision import no_autocast, widen
from ..rates import internals, memory, tracker
from ..rates.reading import RateError
from ..rates.record import Call, Layer
from . import priors
from .posterior import Posterior, sample_with_divergence, sum_over_positions
from .priors import Prior

_RELEASED = (
    "This output no longer has what that needs. To bound memory, an output keeps it until the next forward if it was "
    f"trained on or compiled, and forwards without gradients keep {memory.MEMORY_LIMIT >> 20} MB in all. "
    "Read the rate, or update the metric, before the next forward."
)


class BatchFit(NamedTuple):
    """The table that fits one batch, and the prior that the batch was charged under."""

    family: type[Posterior]
    fitted: Tensor
    table: Tensor
    unfitted: Tensor | None


class LayerCall(Call):
    """Holds a posterior and its KL, until they are released."""

    def __init__(self, layer: Layer, shape: torch.Size, device: torch.device, sampled: bool) -> None:
        super().__init__(layer, shape, device, sampled)
        self._posteriors = tracker.posteriors()
        self._slot = len(self._posteriors.items)
        self._kl: Tensor | None = None
        self._rows: Tensor | None = None  # What is left after `release`.

    @abstractmethod
    def code(self) -> Tensor:
        """With gradients, a tensor whose autograd node this call does not hold."""

    def batch_fit(self, mask: Tensor | None) -> BatchFit | None:
        """For a prior that follows the batches."""
        return None

    def update_prior(self, mask: Tensor | None) -> None:
        """Only a `Prior` learns from batches."""

    def kl(self, mask: Tensor | None = None) -> Tensor:
        kl = self._divergence() if self._kl is None else self._kl
        return kl if mask is None else kl.where(mask, 0)

    def nats(self, mask: Tensor | None, by_row: bool = False) -> Tensor:
        if self._rows is not None and mask is self.mask:
            return self._rows if by_row else self._rows.sum()
        kl = self.kl(mask)
        if not by_row:
            return kl.sum()
        return kl if kl.ndim == 1 else kl.sum([axis for axis in range(kl.ndim) if axis != (self.batch_axis or 0)])

    def release(self) -> None:
        if self._kl is not None and self._kl.ndim > 1:
            with torch.no_grad():
                self._rows = self.nats(self.mask, by_row=True)
            self._kl = None
        self._posteriors.items = []

    def _posterior(self) -> Any:
        if not self._posteriors.items:
            raise RateError(_RELEASED)
        return self._posteriors.items[self._slot]

    def _divergence(self) -> Tensor:
        raise RateError(_RELEASED)

    def _behind(self, code: Tensor, tensors: list[Tensor]) -> Tensor:
        """A copy of `code`, bit for bit, that has `tensors` behind it in the autograd graph.

        DDP and FSDP look for parameters only behind the output, and some take part in the rate alone.
        """
        empty_sums = [tensor[:0].sum() for tensor in tensors if tensor.requires_grad and tensor is not code]
        code = code - sum(empty_sums[1:], empty_sums[0]) if empty_sums else code.clone()
        if internals.eager() and code.grad_fn is not None:
            call: weakref.ref[Call] = weakref.ref(self)
            code.grad_fn.register_prehook(lambda _: memory.after_backward(call))
        return code


class TableCall(LayerCall):
    """A built-in family under a `Prior`. Unless it comes with the sample, the KL waits until someone reads it."""

    def __init__(self, layer: Layer, posterior: Posterior, prior: Prior, sampled: bool) -> None:
        like = posterior.inputs[0]
        super().__init__(layer, like.shape[:-1], like.device, sampled)
        self._posteriors.items.append(posterior)
        self._prior = prior
        table, self._unfitted = prior.snapshot()
        self._table = table.to(like.dtype)
        self._kl_if_fitted: Tensor | None = None
        self._sums: list[Tensor] | None = None
        self._fit: tuple[Tensor | None, BatchFit] | None = None  # With the mask that it is for.
        self._prior_moves = prior.kind == "marginal" and self.training
        self._learned = False

    def code(self) -> Tensor:
        posterior = self._posterior()
        with no_autocast(self._table):
            if not self.differentiable:
                posterior = posterior.rebuilt(in_place=internals.may_overwrite())
                return posterior.code(posterior.draw()) if self.sampled else posterior.centre
            if self.sampled and not self._table.requires_grad and internals.may_overwrite():
                after_backward = partial(memory.after_backward, weakref.ref(self))
                code, kl, self._sums = sample_with_divergence(posterior, self._table, after_backward)
                # The rule for a first batch is left for later: checkpointing would not find the prior as it is now.
                self._kl, self._kl_if_fitted = (kl, None) if self._unfitted is None else (None, kl)
                return code
            code = posterior.code(posterior.draw()) if self.sampled else posterior.rebuilt().centre
            if self.compiled and self.training:  # In the graph, where it shares the sample's work.
                kl, statistics = posterior.divergence(self._table)
                self._kl = self._or_first(kl, posterior)
                self._sums = [sum_over_positions(each.detach()) for each in statistics]
                self._posteriors.items[self._slot] = posterior.detached()
        return self._behind(code, [self._table] if self.sampled else [self._table, *posterior.inputs])

    def distribution(self) -> Distribution:
        return self._posterior().rebuilt()

    def batch_fit(self, mask: Tensor | None) -> BatchFit | None:
        if not self._prior_moves:
            return None
        if self._fit is not None and self._fit[0] is mask:
            return self._fit[1]
        family, table = self._prior.family, self._table
        if self._sums is not None and priors.is_by_example(mask) and not self._needs_a_start():
            fitted = priors.fit_to_sums(family, self._sums, self.shape, table, mask)
        elif self._posteriors.items:
            posterior = self._posterior().detached()
            with no_autocast(table):
                if self._unfitted is not None and self._needs_a_start():
                    table = torch.where(self._unfitted, priors.pooled_fit(posterior, table, mask), table)
                fitted = priors.fit(posterior, table, mask)
        else:
            return None
        self._fit = mask, BatchFit(family, fitted, table, self._unfitted)
        return self._fit[1]

    def update_prior(self, mask: Tensor | None) -> None:
        if not self._learned and (fit := self.batch_fit(mask)) is not None:
            self._learned = True
            rebind = self.compiled and not torch.compiler.is_compiling()
            self._prior.update(fit.fitted, fit.table if self._needs_a_start() else None, rebind)

    def nbytes(self) -> int:
        posteriors = self._posteriors.items[self._slot : self._slot + 1]
        return self._table.nbytes + sum(tensor.nbytes for posterior in posteriors for tensor in posterior.inputs)

    def release(self) -> None:
        super().release()
        self._sums = self._fit = self._kl_if_fitted = None
        self._table = self._table.new_empty(0)

    def _needs_a_start(self) -> bool:
        # Compiled code always has the flag, and an eager loss can look at it.
        return self._unfitted is not None and not (self.compiled and self._prior.is_fitted())

    def _divergence(self) -> Tensor:
        differentiable = self.differentiable and torch.is_grad_enabled()
        # Values that are cached on the posterior must have their gradient, and count against no memory limit.
        posterior = self._posterior() if differentiable else self._posterior().rebuilt(internals.may_overwrite())
        with torch.set_grad_enabled(differentiable), no_autocast(self._table):
            kl = posterior.divergence(self._table)[0] if self._kl_if_fitted is None else self._kl_if_fitted
            kl = self._or_first(kl, posterior)
        if differentiable == self.differentiable:
            self._kl = kl
        return kl

    def _or_first(self, kl: Tensor, posterior: Posterior) -> Tensor:
        """A marginal prior that has seen no batch knows nothing of the features' scale."""
        first = None if self._unfitted is None else posterior.first_divergence()
        return kl if first is None or self._unfitted is None else torch.where(self._unfitted, first, kl)


class DistributionCall(LayerCall):
    """Any posterior and prior that `torch.distributions` knows the KL of."""

    def __init__(self, layer: Layer, posterior: Distribution, prior: Distribution, sampled: bool) -> None:
        if isinstance(prior, Bernoulli):  # torch's KL does not broadcast this family.
            prior = prior.expand(posterior.batch_shape)
        kl = widen(kl_divergence(posterior, prior))
        kl = kl if posterior.event_shape else kl.sum(-1)
        super().__init__(layer, kl.shape, kl.device, sampled)
        self._posteriors.items.append(posterior)
        self._kl = kl

    def code(self) -> Tensor:
        posterior = self._posterior()
        if not self.sampled:
            code = posterior.mean
        elif posterior.has_rsample:
            code = posterior.rsample()
        else:
            mean = posterior.mean
            code = posterior.sample() + (mean - mean.detach())  # A straight-through gradient.
        return self._behind(code, [self.kl()])

    def distribution(self) -> Distribution:
        return self._posterior()

    def nbytes(self) -> int:
        distributions, size = self._posteriors.items[self._slot : self._slot + 1], 0
        for distribution in distributions:
            distributions += [value for value in vars(distribution).values() if isinstance(value, Distribution)]
            size += sum(value.nbytes for value in vars(distribution).values() if isinstance(value, Tensor))
        return size
