"""One run of a layer: its sample, and its divergence from the prior as that was at the time."""

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, kl_divergence

from .._utils.precision import no_autocast, widen
from ..rates import internals
from ..rates.record import Call, Layer
from .posterior import Posterior, sample_with_divergence
from .priors import Prior, Snapshot


class TableCall(Call):
    """A built-in family under a `Prior`. Unless it comes with the sample, the KL waits until someone reads it."""

    def __init__(self, layer: Layer, posterior: Posterior, prior: Prior, sampled: bool) -> None:
        like = posterior.inputs[0]
        super().__init__(layer, like.shape[:-1], like.device, sampled)
        self._posterior = posterior
        self._prior = prior
        snapshot = prior.snapshot()
        self._snapshot = Snapshot(snapshot.table.to(like.dtype), snapshot.unfitted)
        self._kl: Tensor | None = None
        self._sums: list[Tensor] | None = None
        self.prior_moves = prior.kind == "marginal" and self.training
        self._learned = False

    def code(self) -> Tensor:
        posterior, table = self._posterior, self._snapshot.table
        if not self.sampled:
            code = posterior.rebuilt().centre
            return _depending_on(code, [*posterior.inputs, table]) if self.differentiable else code
        with no_autocast(table):
            if self.differentiable and not table.requires_grad and internals.eager():
                code, self._kl, self._sums = sample_with_divergence(posterior, table)
                return code
            if not self.differentiable:
                posterior = posterior.rebuilt()
            code = posterior.code(posterior.draw(shared=False))
        return _depending_on(code, [table]) if table.requires_grad else code

    def distribution(self) -> Distribution:
        posterior = self._posterior.rebuilt()
        assert isinstance(posterior, Distribution)
        return posterior

    def kl(self) -> Tensor:
        differentiable = self.differentiable and torch.is_grad_enabled()
        # Values that are cached on the posterior must have their gradient, and count against no memory limit.
        posterior = self._posterior if differentiable else self._posterior.rebuilt()
        kl = self._kl
        if kl is None:
            kl = posterior.divergence(self._snapshot.table)[0]
            if differentiable == self.differentiable:
                self._kl = kl
        if self._snapshot.unfitted is not None and (first := posterior.first_divergence()) is not None:
            return torch.where(self._snapshot.unfitted, first, kl)
        return kl

    def update_prior(self, mask: Tensor | None) -> None:
        if self.prior_moves and not self._learned:
            self._learned = True
            self._prior.update(self._posterior.rebuilt(), self._snapshot, mask, self._sums)
        self._sums = None

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self._posterior.inputs, self._snapshot.table))


class DistributionCall(Call):
    """Any posterior and prior that `torch.distributions` knows the KL of."""

    def __init__(self, layer: Layer, posterior: Distribution, prior: Distribution, sampled: bool) -> None:
        if isinstance(prior, Bernoulli):  # torch's KL does not broadcast this family.
            prior = prior.expand(posterior.batch_shape)
        kl = widen(kl_divergence(posterior, prior))
        self._kl = kl if posterior.event_shape else kl.sum(-1)
        super().__init__(layer, self._kl.shape, kl.device, sampled)
        self._posterior = posterior

    def code(self) -> Tensor:
        posterior = self._posterior
        if not self.sampled:
            code = posterior.mean
        elif posterior.has_rsample:
            code = posterior.rsample()
        else:
            mean = posterior.mean
            code = posterior.sample() + (mean - mean.detach())  # A straight-through gradient.
        return _depending_on(code, [self._kl])

    def distribution(self) -> Distribution:
        return self._posterior

    def kl(self) -> Tensor:
        return self._kl

    def update_prior(self, mask: Tensor | None) -> None:
        """Only a `Prior` learns from batches."""

    def nbytes(self) -> int:
        distributions, size = [self._posterior], self._kl.nbytes
        for distribution in distributions:
            distributions += [value for value in vars(distribution).values() if isinstance(value, Distribution)]
            size += sum(value.nbytes for value in vars(distribution).values() if isinstance(value, Tensor))
        return size


def _depending_on(code: Tensor, tensors: list[Tensor]) -> Tensor:
    """A copy of `code`, bit for bit, that has `tensors` behind it in the autograd graph.

    DDP and FSDP look for parameters only behind the output, and some take part in the rate alone.
    """
    empty_sums = [tensor[:0].sum() for tensor in tensors if tensor.requires_grad and tensor is not code]
    return code - sum(empty_sums[1:], empty_sums[0]) if empty_sums else code.clone()
