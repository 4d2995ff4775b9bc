"""The divergences that the layers are charged, each summed over the last axis.

Each is one autograd function that saves only what sampling has saved already. Their backward passes are
differentiable, and work under `vmap`.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Below float32's resolution above 1e-10. It keeps a logarithm and its gradient finite.
TINY = 1e-18


class _Fused(torch.autograd.Function):
    """The first output is the KL. Any others are by-products for the marginal prior, without a gradient."""

    generate_vmap_rule = True

    def __init_subclass__(cls) -> None:
        # `apply` looks the signature up on every call, which takes longer than the formula does on a small batch.
        vars(cls.forward)["__signature__"] = inspect.signature(cls.forward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)


def evaluate(formula: type[_Fused], *inputs: Tensor) -> tuple[Tensor, ...]:
    # The compiler fuses and differentiates the plain formula itself.
    plain = torch.compiler.is_compiling() or not torch.is_grad_enabled()
    return formula.forward(*inputs) if plain else formula.apply(*inputs)


class NormalKL(_Fused):
    """Between diagonal normals (eqs. 57 and 61). Also gives each unit's E[(u − prior_loc)²] / prior_variance."""

    @staticmethod
    def forward(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        twice, spread = _normal_terms(loc, scale, prior_loc, prior_variance)
        return twice.sum(-1) / 2, spread

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        return _normal_gradients(grad.unsqueeze(-1), any(ctx.needs_input_grad[2:]), *ctx.saved_tensors)


class MagnitudeKL(_Fused):
    """The same for the logarithm of a log-normal magnitude whose mean is |value|. An exact zero costs nothing.

    Also gives the mean of the logarithm and the normal's by-product, both 0 at a zero.
    """

    @staticmethod
    def forward(value: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, ...]:
        loc, live = log_mean(value, scale), value.detach().sign().abs_()
        twice, spread = _normal_terms(loc, scale, prior_loc, prior_variance)
        return twice.mul_(live).sum(-1) / 2, loc.mul_(live), spread.mul_(live)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        value, scale, *prior = ctx.saved_tensors
        grad = _times(value.detach().sign().abs_(), grad.unsqueeze(-1))
        needed = any(ctx.needs_input_grad[2:])
        grad_loc, grad_scale, *grad_prior = _normal_gradients(grad, needed, log_mean(value, scale), scale, *prior)
        slope = value.abs().add_(TINY).reciprocal_().copysign(value)
        return _times(slope, grad_loc), grad_scale.addcmul(grad_loc, scale, value=-1), *grad_prior


class BernoulliKL(_Fused):
    """Between independent Bernoulli units (eq. 62), where `probs` is the sigmoid of `logits`."""

    @staticmethod
    def forward(logits: Tensor, probs: Tensor, prior: Tensor) -> tuple[Tensor]:
        # p (l − l₀) − softplus(l) + softplus(l₀), with the large terms cancelled first.
        units = (probs * logits).sub_(F.softplus(logits)).addcmul_(probs, prior.logit(), value=-1)
        return (units.sub_(torch.log1p(-prior)).sum(-1),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 3
        logits, probs, prior = ctx.saved_tensors
        grad, grad_prior = grad.unsqueeze(-1), None
        if ctx.needs_input_grad[2]:
            grad_prior = _times(prior - probs, grad).sum_to_size(prior.shape) / (prior * (1 - prior))
        # The whole gradient goes through `probs`, where it is just the difference of the logits.
        return None, _times(logits - prior.logit(), grad), grad_prior


def log_mean(value: Tensor, scale: Tensor) -> Tensor:
    """The mean of log |u| that gives |u| the mean |value|."""
    return value.abs().add_(TINY).log_().addcmul_(scale, scale, value=-0.5)


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def _normal_terms(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
    spread = (loc - prior_loc).pow_(2).addcmul_(scale, scale).div_(prior_variance)
    return scale.log().mul_(-2).add_(prior_variance.log() - 1).add_(spread), spread


def _normal_gradients(
    grad: Tensor, of_prior: bool, loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    grad_loc = _times((loc - prior_loc).div_(prior_variance), grad)
    grad_scale = _times((scale / prior_variance).addcdiv_(scale.new_ones(()), scale, value=-1), grad)
    if not of_prior:
        return grad_loc, grad_scale, None, None
    grad_variance = _times(loc - prior_loc, grad_loc).addcmul_(grad_scale, scale).sum_to_size(prior_variance.shape)
    return grad_loc, grad_scale, -grad_loc.sum_to_size(prior_loc.shape), -0.5 * grad_variance / prior_variance


def _times(temporary: Tensor, factor: Tensor) -> Tensor:
    """In place, unless the backward pass is being differentiated too."""
    return temporary * factor if torch.is_grad_enabled() else temporary.mul_(factor)
