"""What a user would write instead of mireg's latent layers and pairwise estimators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Bernoulli, LogNormal, Normal, kl_divergence


def _gaussian(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    return layer.encoder(x), 2 * layer.noise(x).sigmoid()


def _log_normal(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    return F.softplus(layer.encoder(x)).log(), 0.7 * layer.noise(x).sigmoid()


def by_hand(kind: str, layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """A sample and the mean KL to the standard prior, from the layer's own parameters."""
    if kind == "rbm":
        p = F.linear(x, layer.weight, layer.hidden_bias).sigmoid()
        kl = p * (2 * p + 1e-8).log() + (1 - p) * (2 * (1 - p) + 1e-8).log()
        return p + (torch.bernoulli(p.detach()) - p).detach(), kl.sum(1).mean()
    mean, std = (_gaussian if kind == "gaussian" else _log_normal)(layer, x)
    sample = mean + std * torch.randn_like(std)
    kl = 0.5 * (mean.square() + std.square() - 1) - std.log()
    return sample if kind == "gaussian" else sample.exp(), kl.sum(1).mean()


def with_distributions(kind: str, layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    if kind == "rbm":
        q = Bernoulli(logits=F.linear(x, layer.weight, layer.hidden_bias))
        return q.probs + (q.sample() - q.probs).detach(), kl_divergence(
            q, Bernoulli(torch.full_like(q.probs, 0.5))
        ).sum(1).mean()
    family, encode = (Normal, _gaussian) if kind == "gaussian" else (LogNormal, _log_normal)
    q = family(*encode(layer, x))
    return q.rsample(), kl_divergence(q, family(x.new_zeros(()), x.new_ones(()))).sum(1).mean()


def broadcast_contrastive(posterior: Normal, rows: int) -> Tensor:
    """The contrastive bound from the first `rows` codes, with `log_prob` on a few codes at a time."""
    size = len(posterior.loc)
    codes, own = posterior.sample()[:rows], []
    for start in range(0, rows, step := max(1, 4096 // size)):
        log_q = posterior.log_prob(codes[start : start + step, None]).sum(-1)
        own.append(log_q.diagonal(start) - log_q.logsumexp(1))
    return torch.cat(own).mean() + math.log(size)
