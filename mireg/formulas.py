"""The divergences that the layers are charged, each summed over the last axis, and related formulas.

A divergence is one autograd function, which saves only what sampling has saved already.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fusing import Fused, times

# Below float32's resolution above 1e-10. It keeps a logarithm and its gradient finite.
TINY = 1e-18


class _Divergence(Fused):
    """The first output is the KL. Any others are by-products for the prior, without a gradient."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)


class NormalKL(_Divergence):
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


class MagnitudeKL(_Divergence):
    """The same for the logarithm of a log-normal magnitude whose mean is |value|. An exact zero costs nothing.

    Also gives the mean of the logarithm, the normal's by-product, the sign and its absolute value, all 0 at a zero.
    """

    @staticmethod
    def forward(value: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, ...]:
        loc, sign = log_mean(value, scale), value.detach().sign()
        live = sign.abs()
        twice, spread = _normal_terms(loc, scale, prior_loc, prior_variance)
        return twice.mul_(live).sum(-1) / 2, loc.mul_(live), spread.mul_(live), sign, live

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        value, scale, *prior = ctx.saved_tensors
        grad = times(value.detach().sign().abs_(), grad.unsqueeze(-1))
        needed = any(ctx.needs_input_grad[2:])
        grad_loc, grad_scale, *grad_prior = _normal_gradients(grad, needed, log_mean(value, scale), scale, *prior)
        slope = torch.copysign(value.new_full((), TINY), value.detach()).add_(value).reciprocal_()
        return times(times(slope, _steady(value)), grad_loc), grad_scale.addcmul(grad_loc, scale, value=-1), *grad_prior


class BernoulliKL(_Divergence):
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
            grad_prior = times(prior - probs, grad).sum_to_size(prior.shape) / (prior * (1 - prior))
        # The whole gradient goes through `probs`, where it is just the difference of the logits.
        return None, times(logits - prior.logit(), grad), grad_prior


class LogNormalSample(Fused):
    """value · exp(scale · noise − scale² / 2). Not through log |value|, so that an exact zero still gets a gradient."""

    @staticmethod
    def forward(value: Tensor, scale: Tensor, noise: Tensor) -> Tensor:
        return times(_unit_mean_factor(scale, noise), value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        value, scale, noise = ctx.saved_tensors
        grad_value = times(_unit_mean_factor(scale, noise), grad)
        return grad_value, times(times(noise - scale, value), grad_value), None


def log_mean(value: Tensor, scale: Tensor) -> Tensor:
    """The mean of log |u| that gives |u| the mean |value|. Only a steady value gets a gradient from it."""
    if torch.is_grad_enabled():
        value = torch.where(_steady(value) > 0, value, value.detach())
    return value.abs().add_(TINY).log_().addcmul_(scale, scale, value=-0.5)


def root_mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) / math.sqrt(x.shape[-1])


def class_logits(logits: Tensor) -> Tensor:
    """A single logit stands for two classes."""
    return logits if logits.shape[-1] > 1 else torch.cat([torch.zeros_like(logits), logits], -1)


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def _steady(value: Tensor) -> Tensor:
    """1 for a value that is not small beside its row, and 0 for one that is.

    The slope of log |value| has no finite mean over features that cross zero, and its spikes wreck a backbone.
    """
    value = value.detach()
    return value.abs().gt_(0.1 * root_mean_square(value))


def _unit_mean_factor(scale: Tensor, noise: Tensor) -> Tensor:
    return times(noise.sub(scale, alpha=0.5), scale).exp_()


def _normal_terms(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
    spread = (loc - prior_loc).pow_(2).addcmul_(scale, scale).div_(prior_variance)
    return scale.log().mul_(-2).add_(prior_variance.log() - 1).add_(spread), spread


def _normal_gradients(
    grad: Tensor, of_prior: bool, loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    grad_loc = times((loc - prior_loc).div_(prior_variance), grad)
    grad_scale = times((scale / prior_variance).addcdiv_(scale.new_ones(()), scale, value=-1), grad)
    if not of_prior:
        return grad_loc, grad_scale, None, None
    grad_variance = times(loc - prior_loc, grad_loc).addcmul_(grad_scale, scale).sum_to_size(prior_variance.shape)
    return grad_loc, grad_scale, -grad_loc.sum_to_size(prior_loc.shape), -0.5 * grad_variance / prior_variance
