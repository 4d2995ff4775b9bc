"""The divergences that the layers are charged, each summed over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def normal_kl(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
    """KL between diagonal normals (eqs. 57 and 61).

    Also returns each unit's E[(u − prior_loc)²] / prior_variance, a by-product that the marginal prior reuses.
    """
    return _fused(_NormalKL, loc, scale, prior_loc, prior_variance)


class _NormalKL(torch.autograd.Function):
    """Saves no tensor that sampling does not save already. The backward is differentiable."""

    generate_vmap_rule = True

    @staticmethod
    def forward(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        spread = (loc - prior_loc).pow_(2).addcmul_(scale, scale).div_(prior_variance)
        return scale.log().mul_(-2).add_(prior_variance.log() - 1).add_(spread).sum(-1) / 2, spread

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        loc, scale, prior_loc, prior_variance = ctx.saved_tensors
        grad = grad.unsqueeze(-1)
        grad_loc = _times((loc - prior_loc).div_(prior_variance), grad)
        grad_scale = _times((scale / prior_variance).addcdiv_(scale.new_ones(()), scale, value=-1), grad)
        if not any(ctx.needs_input_grad[2:]):
            return grad_loc, grad_scale, None, None
        grad_variance = _times(loc - prior_loc, grad_loc).addcmul_(grad_scale, scale).sum_to_size(prior_variance.shape)
        return grad_loc, grad_scale, -grad_loc.sum_to_size(prior_loc.shape), -0.5 * grad_variance / prior_variance


def bernoulli_kl(logits: Tensor, probs: Tensor, prior_probs: Tensor) -> Tensor:
    """KL between independent Bernoulli units (eq. 62), where `probs` is the sigmoid of `logits`."""
    return _fused(_BernoulliKL, logits, probs, prior_probs)


class _BernoulliKL(torch.autograd.Function):
    """Sends the whole gradient through `probs`, where it is just the difference of the logits."""

    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor, probs: Tensor, prior_probs: Tensor) -> Tensor:
        # p (l − l₀) − softplus(l) + softplus(l₀), with the large terms cancelled first.
        units = (probs * logits).sub_(F.softplus(logits)).addcmul_(probs, prior_probs.logit(), value=-1)
        return units.sub_(torch.log1p(-prior_probs)).sum(-1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, probs, prior_probs = ctx.saved_tensors
        grad, grad_prior = grad.unsqueeze(-1), None
        if ctx.needs_input_grad[2]:
            grad_prior = _times(prior_probs - probs, grad).sum_to_size(prior_probs.shape) / (
                prior_probs * (1 - prior_probs)
            )
        return None, _times(logits - prior_probs.logit(), grad), grad_prior


def _times(temporary: Tensor, factor: Tensor) -> Tensor:
    """In place, unless the backward pass is being differentiated too."""
    return temporary * factor if torch.is_grad_enabled() else temporary.mul_(factor)


def _fused(function: Any, *inputs: Tensor) -> Any:
    """The compiler fuses and differentiates the plain formula itself."""
    plain = torch.compiler.is_compiling() or not torch.is_grad_enabled()
    return function.forward(*inputs) if plain else function.apply(*inputs)


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
