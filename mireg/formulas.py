"""The divergences that the layers are charged, each summed over the last axis."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def normal_kl(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
    """KL between diagonal normals (eqs. 57 and 61).

    Also returns each unit's E[(u − prior_loc)²] / prior_variance, a by-product that the marginal prior reuses.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _NormalKL.forward(loc, scale, prior_loc, prior_variance)
    return _NormalKL.apply(loc, scale, prior_loc, prior_variance)


class _NormalKL(torch.autograd.Function):
    """Saves no tensor that sampling does not save already. The backward is differentiable."""

    generate_vmap_rule = True

    @staticmethod
    def forward(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        inverse = prior_variance.rsqrt()
        ratio = scale * inverse
        spread = (loc - prior_loc).mul_(inverse).pow_(2).addcmul_(ratio, ratio)
        return 0.5 * (spread.sum(-1) - loc.shape[-1]) - ratio.log().sum(-1), spread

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
        weight = grad / prior_variance
        offset = loc - prior_loc
        grad_loc = weight * offset
        grad_scale = torch.addcdiv(weight * scale, grad, scale, value=-1)
        if not any(ctx.needs_input_grad[2:]):
            return grad_loc, grad_scale, None, None
        grad_variance = torch.addcmul(grad_loc * offset, grad_scale, scale).sum_to_size(prior_variance.shape)
        return grad_loc, grad_scale, -grad_loc.sum_to_size(prior_loc.shape), -0.5 * grad_variance / prior_variance


def bernoulli_kl(logits: Tensor, probs: Tensor, prior_probs: Tensor) -> Tensor:
    """KL between independent Bernoulli units (eq. 62), where `probs` is the sigmoid of `logits`."""
    log_on = F.logsigmoid(logits)
    return torch.lerp(log_on - logits - torch.log1p(-prior_probs), log_on - prior_probs.log(), probs).sum(-1)


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
