"""What a user would write instead of mireg's layers and pairwise estimators."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal


class SameFunction(nn.Module):
    """A same-width layer in plain PyTorch: rank-16 noise, the KL to running moments, and their update.

    It takes a mireg layer's weights. An NCHW map goes through 1×1 convolutions, which need no change of layout.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, weight in layer.noise.named_parameters():
            self.register_parameter(name, nn.Parameter(weight.detach().clone()))
        self.register_buffer("moments", layer.prior.moments.clone())
        self.max_std = getattr(layer, "max_std", None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A sample, and the mean KL for each example."""
        size = x.square().mean(1, keepdim=True).sqrt() + 1e-8
        level = _mix((_mix(x, self.down) / size).tanh(), self.up, self.bias)
        prior = [_per_unit(row, x) for row in self.moments.clone()]
        if self.max_std is None:
            return self._gaussian(x, level + _per_unit(1 + self.size_bias, x) * size.log(), *prior)
        return self._log_normal(x, self.max_std * level.sigmoid(), size, *prior)

    def _gaussian(self, x: Tensor, log_std: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        std = log_std.exp()
        spread = (x - mean).square() + std.square()
        kl = 0.5 * (spread / variance + (variance.log() - 1)) - log_std
        with torch.no_grad():
            self.moments.lerp_(torch.stack([_mean(x), _mean(spread)]), 0.1)
        return x + std * torch.randn_like(std), kl.sum() / len(x)

    def _log_normal(self, x: Tensor, std: Tensor, size: Tensor, *prior: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance, negative, zero, positive = prior
        live = x != 0
        magnitude = torch.where(x.abs() > 0.1 * size, x, x.detach()).abs() + 1e-18
        half_variance = std.square() / 2
        loc = magnitude.log() - half_variance
        spread = (loc - mean).square() + 2 * half_variance
        kl = 0.5 * (spread / variance + (variance.log() - 1)) - std.log()
        log_sign = torch.where(x > 0, (positive + 1e-6).log(), (negative + 1e-6).log())
        kl = torch.where(live, kl - log_sign, -(zero + 1e-6).log())
        with torch.no_grad():
            used, plus = _mean(live.float()), _mean((x > 0).float())
            magnitudes = [_mean(each * live) / used.clamp_min(1e-8) for each in (loc, spread)]
            self.moments.lerp_(torch.stack([*magnitudes, used - plus, 1 - used, plus]), 0.1)
        return x * (std * torch.randn_like(std) - half_variance).exp(), kl.sum() / len(x)


def _mix(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias) if x.ndim == 2 else F.conv2d(x, weight[:, :, None, None], bias)


def _per_unit(values: Tensor, like: Tensor) -> Tensor:
    return values if like.ndim == 2 else values[:, None, None]


def _mean(x: Tensor) -> Tensor:
    return x.mean(0 if x.ndim == 2 else (0, 2, 3))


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


def broadcast_contrastive(posterior: Normal, rows: int) -> Tensor:
    """The contrastive bound from the first `rows` codes, with `log_prob` on a few codes at a time."""
    size = len(posterior.loc)
    codes, own = posterior.sample()[:rows], []
    for start in range(0, rows, step := max(1, 4096 // size)):
        log_q = posterior.log_prob(codes[start : start + step, None]).sum(-1)
        own.append(log_q.diagonal(start) - log_q.logsumexp(1))
    return torch.cat(own).mean() + math.log(size)
