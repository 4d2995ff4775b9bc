"""Additive Gaussian noise."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from .._utils import checks
from .._utils.precision import constant, for_weight, no_autocast, widen
from ..rates.internals import exporting
from . import draws as standard
from .base import StochasticBottleneck
from .noise import LowRankNoise, NoiseLevel, add_weighted_sum, bounded_std, damped, through_bounded_std
from .posterior import Posterior
from .priors import Prior

_MAX_LATENT_STD = 2.0
_LOG_RANGE = 200  # The logarithm of any float32 lies in an interval of this width.
_ROUNDING_NATS = 0.125
_RESOLUTION = torch.finfo(torch.float32).eps


class GaussianBottleneck(StochasticBottleneck):
    """The code u = μ(x) + σ(x) ε of a variational classifier.

    Without `latent_features`, μ(x) = x and σ is relative to the root mean square of x, so the layer is a drop-in
    like `nn.Dropout`. With it, μ and σ come from two linear maps, and σ lies between 0.0002 and 2. That is eq. 57 of
    [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Args:
        in_features: The width of the input.
        latent_features: The width of the code.
        dim: The feature axis.
        prior: "marginal" (running moments of the code), "learned" or "standard" (N(0, 1)).
        initial_noise: Where σ starts in the same-width form, relative to the root mean square.
            0.5 is as loud as dropout 0.2.
        bias: Whether the linear map to μ has a bias.

    Examples:
        >>> layer = mireg.GaussianBottleneck(8)
        >>> x = torch.randn(4, 8)
        >>> torch.equal(layer(x), x), torch.equal(layer.eval()(x), x)
        (False, True)
    """

    _WIDE = (*StochasticBottleneck._WIDE, "encoder", "noise")

    def __init__(
        self,
        in_features: int,
        latent_features: int | None = None,
        *,
        dim: int = -1,
        prior: str = "marginal",
        initial_noise: float = 0.25,
        bias: bool = True,
    ) -> None:
        super().__init__(in_features, latent_features, dim=dim)
        checks.positive("initial_noise", initial_noise)
        self.prior = Prior(prior, NormalPosterior, self.out_features)
        self.noise: nn.Module
        if latent_features is None:
            self.noise = NoiseLevel(in_features, math.log(initial_noise), relative=True)
        else:
            self.encoder = nn.Linear(in_features, latent_features, bias=bias)
            self.noise = nn.Linear(in_features, latent_features)

    def posterior(self, x: Tensor) -> Distribution:
        features = self.features(x)
        if self.latent_features is not None:
            features = for_weight(features, self.encoder.weight)
        if exporting(x):
            return NormalPosterior.without_noise(features if self.latent_features is None else self.encoder(features))
        if self.latent_features is None:
            features = widen(features)
            return RelativeNormalPosterior(features, self.noise().to(features.dtype), self._least_size())
        return BoundedNormalPosterior(widen(self.encoder(features)), widen(self.noise(features)), _MAX_LATENT_STD)


class NormalPosterior(Normal, Posterior):
    """Independent normal units. A prior's rows are the mean and the variance."""

    rows = 2
    least_size: Tensor | None = None

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        Distribution.__init__(self, loc.shape, validate_args=False)
        self.inputs = loc, scale
        self.loc = self.centre = loc
        self.scale = scale

    @staticmethod
    def without_noise(loc: Tensor) -> "NormalPosterior":
        """For export, which needs the centre alone."""
        return NormalPosterior(loc, loc)

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return torch.stack([free[0], free[1].exp()])

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return Normal(table[0], table[1].sqrt(), validate_args=False)

    @staticmethod
    def typical_size(table: Tensor) -> Tensor:
        return table[1].mean().sqrt()

    @staticmethod
    def pooled(tables: Tensor, shares: Tensor) -> Tensor:
        weights = shares.unsqueeze(1) if shares.ndim == 1 else shares  # Or one for each unit.
        mean = (weights * tables[0]).sum(0)
        return torch.stack([mean, (weights * (tables[1] + (tables[0] - mean).square())).sum(0)])

    @staticmethod
    def centred(table: Tensor, around: Tensor) -> Tensor:
        variance = (table[1] - (table[0] - around[0]).square()).maximum(table[1] * _RESOLUTION)
        return torch.cat([table[:1], variance[None], table[2:]])

    @classmethod
    def adopt(cls, distribution: Distribution) -> Posterior | None:
        if type(distribution) is Normal or isinstance(distribution, NormalPosterior):
            return NormalPosterior(*torch.broadcast_tensors(widen(distribution.loc), widen(distribution.scale)))
        return None

    def expand(self, batch_shape: Any, _instance: Any = None) -> Normal:
        return Normal(self.loc.expand(batch_shape), self.scale.expand(batch_shape), validate_args=False)

    def is_as_built(self) -> bool:
        return self.loc is self.inputs[0] and self.scale is self.inputs[1]

    def draw(self) -> Tensor:
        return standard.normal(self.loc)

    def code(self, noise: Tensor) -> Tensor:
        scale = self._take_scale() if self.in_place else self.scale
        return torch.addcmul(self.loc, scale, noise, out=scale) if self.in_place else self.loc + scale * noise

    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Σ (E[(u − m)²] / v + log v − 1) / 2 − log σ, for a prior with mean m and variance v."""
        mean, variance = table.unbind()
        spread = second_moment(self.loc, self.scale, mean)
        half_units = variance.shape[0] / 2
        offset = torch.add(
            constant(-half_units, variance) if self.in_place else -half_units, variance.log().sum(), alpha=0.5
        )
        cross_entropy = add_weighted_sum(offset, spread, variance.reciprocal(), 0.5)
        return self._less_log_scales(cross_entropy), [self.loc, spread]

    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        """dKL/dμ = (μ − m) / v, and dKL/d log σ = σ² / v − 1."""
        mean, variance = table.unbind()
        grad_kl = grad_kl.unsqueeze(-1)
        scale = self._take_scale()
        weighted = torch.div(grad_kl, variance, out=torch.empty_like(scale)) if scale.ndim > 2 else grad_kl / variance
        grad_log_scale = (scale * weighted).addcmul_(noise, grad_code).mul_(scale).sub_(grad_kl)
        grad_loc = torch.addcmul(grad_code, torch.sub(self.loc, mean, out=scale), weighted, out=scale)
        return self._to_inputs(grad_loc, grad_log_scale)

    def first_divergence(self) -> Tensor:
        """The prior is a mixture of N(0, v) over all v. Each position pays for its best v, and for naming it."""
        units = self.loc.shape[-1]
        best_variance = second_moment(damped(self.loc, self.least_size), self.scale, 0.0).mean(-1)
        with no_autocast(best_variance):
            return self._less_log_scales(units / 2 * best_variance.log() + cost_of_a_scale(units))

    def _take_scale(self) -> Tensor:
        """σ, in a tensor that the caller may overwrite."""
        return self.scale.clone()

    def _less_log_scales(self, nats: Tensor) -> Tensor:
        return nats - self.scale.log().sum(-1)

    def _to_inputs(self, grad_loc: Tensor, grad_log_scale: Tensor) -> list[Tensor]:
        return [grad_loc, grad_log_scale.div_(self.scale)]


class _LazyNormalPosterior(NormalPosterior):
    """σ is a function of the inputs, which is worked out only when it is needed."""

    def __init__(self, loc: Tensor, *others: Tensor) -> None:
        Distribution.__init__(self, loc.shape, validate_args=False)
        self.inputs = loc, *others
        self.loc = self.centre = loc
        self._scale: Tensor | None = None

    @property
    def scale(self) -> Tensor:
        if self._scale is None:
            with nullcontext() if self.in_place else no_autocast(self.loc):  # The caller has seen to it.
                self._scale = self._new_scale()
        return self._scale

    @scale.setter
    def scale(self, value: Tensor) -> None:
        self._scale = value

    def is_as_built(self) -> bool:
        return self.loc is self.inputs[0] and self._scale is None

    def _new_scale(self) -> Tensor:
        raise NotImplementedError

    def _take_scale(self) -> Tensor:
        scale = self.scale
        self._scale = None
        return scale


class BoundedNormalPosterior(_LazyNormalPosterior):
    """N(loc, σ²), where σ is `level` squashed below `max_std`."""

    def __init__(self, loc: Tensor, level: Tensor, max_std: float) -> None:
        super().__init__(loc, level)
        self.constants = (max_std,)

    def _new_scale(self) -> Tensor:
        return bounded_std(self.inputs[1], self.constants[0], self.in_place)

    def _to_inputs(self, grad_loc: Tensor, grad_log_scale: Tensor) -> list[Tensor]:
        scale = self._take_scale()
        return [grad_loc, through_bounded_std(grad_log_scale.div_(scale), scale, *self.constants)]


class RelativeNormalPosterior(LowRankNoise, _LazyNormalPosterior):
    """N(x, σ²), where log σ is a low-rank function of x. The inputs are x and the weights of a `NoiseLevel`."""

    def __init__(self, features: Tensor, weights: Tensor, least_size: Tensor | None) -> None:
        super().__init__(features, weights)
        self.least_size = least_size
        self.constants = (least_size,)

    def _new_scale(self) -> Tensor:
        level = self.network.level()
        return level.exp_() if self.in_place else level.exp()

    def _less_log_scales(self, nats: Tensor) -> Tensor:
        # From the narrow factors, with no pass over the full width.
        return add_weighted_sum(nats, self.network.hidden, self.network.up.sum(1), -1)

    def _to_inputs(self, grad_loc: Tensor, grad_log_scale: Tensor) -> list[Tensor]:
        return self.network.backward(grad_log_scale, grad_loc)


def second_moment(loc: Tensor, scale: Tensor, around: Tensor | float) -> Tensor:
    """E[(u − around)²] for u ~ N(loc, scale²)."""
    return (loc - around).pow_(2).addcmul_(scale, scale)


def cost_of_a_scale(units: int) -> float:
    """The nats that it takes to name a log-scale on a grid so fine that rounding to it costs almost nothing."""
    return math.log(_LOG_RANGE * math.sqrt(units)) + _ROUNDING_NATS
