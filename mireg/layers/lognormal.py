"""Multiplicative log-normal noise, also known as information dropout."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, LogNormal, Normal, constraints, kl_divergence, register_kl

from .._utils import checks
from .._utils.precision import for_weight, no_autocast, widen
from ..rates.internals import exporting
from . import draws as standard
from .base import StochasticBottleneck
from .gaussian import BoundedNormalPosterior, NormalPosterior, cost_of_a_scale, second_moment
from .noise import LowRankNoise, NoiseLevel, add_weighted_sum, bounded_std, root_mean_square, through_bounded_std
from .posterior import Posterior, smooth
from .priors import Prior

# Below float32's resolution above 1e-10. It keeps a logarithm and its gradient finite.
_TINY = 1e-18
# The slope of log |x| has no finite mean over features that cross zero, and its spikes wreck a backbone. So it is cut
# for a feature below this share of its position's root mean square. The value of the rate is exact.
_SMALL_FEATURE = 0.1
_SIGNS = 3


class LogNormalBottleneck(StochasticBottleneck):
    """The code u = f(x) exp(α(x) ε) of information dropout.

    Without `latent_features`, f(x) is x, scaled so that the mean of u is x. The noise leaves signs and exact zeros
    untouched, so the rate includes what they carry. With it, f is a linear map and a softplus. That is eq. 61 of
    [Vera et al. (2023)](https://arxiv.org/abs/2010.11642).

    Args:
        in_features: The width of the input.
        latent_features: The width of the code.
        dim: The feature axis.
        prior: "marginal" (running moments of the code), "learned" or "standard" (log N(0, 1), equally likely signs).
        max_std: The upper limit of α.
        initial_noise: Where α starts in the same-width form. It starts at half of `max_std` at most.

    Examples:
        >>> layer = mireg.LogNormalBottleneck(3)
        >>> layer(torch.tensor([[-2.0, 0.0, 5.0]])).sign().tolist()
        [[-1.0, 0.0, 1.0]]
    """

    _WIDE = (*StochasticBottleneck._WIDE, "encoder", "noise")

    def __init__(
        self,
        in_features: int,
        latent_features: int | None = None,
        *,
        dim: int = -1,
        prior: str = "marginal",
        max_std: float = 0.7,
        initial_noise: float = 0.25,
    ) -> None:
        super().__init__(in_features, latent_features, dim=dim)
        checks.positive("max_std", max_std)
        checks.positive("initial_noise", initial_noise)
        self.max_std = max_std
        family = SignedPosterior if latent_features is None else LogNormalPosterior
        self.prior = Prior(prior, family, self.out_features)
        self.noise: nn.Module
        if latent_features is None:
            share = min(initial_noise / max_std, 0.5)
            self.noise = NoiseLevel(in_features, math.log(share / (1 - share)), relative=False)
        else:
            self.encoder = nn.Linear(in_features, latent_features)
            self.noise = nn.Linear(in_features, latent_features)

    def posterior(self, x: Tensor) -> Distribution:
        features = self.features(x)
        if self.latent_features is not None:
            features = for_weight(features, self.encoder.weight)
        if exporting(x):
            centre = features if self.latent_features is None else F.softplus(self.encoder(features))
            return NormalPosterior.without_noise(centre)
        if self.latent_features is None:
            features = widen(features)
            return RelativeSignedPosterior(features, self.noise().to(features.dtype), self.max_std, self._least_size())
        value = F.softplus(widen(self.encoder(features)))
        return LogNormalPosterior(value, widen(self.noise(features)), self.max_std)


class LogNormalPosterior(LogNormal, Posterior):
    """A normal code in the logarithm, whose median is `value`. A prior's rows are those of that normal.

    `spread` is α itself, or with `max_std` a level that is squashed below that.
    """

    rows = NormalPosterior.rows
    table = staticmethod(NormalPosterior.table)
    pooled = staticmethod(NormalPosterior.pooled)
    centred = staticmethod(NormalPosterior.centred)

    def __init__(self, value: Tensor, spread: Tensor, *max_std: float) -> None:
        Distribution.__init__(self, value.shape, validate_args=False)
        self.inputs = value, spread
        self.constants = max_std
        self.centre = value
        self.transforms = [torch.distributions.ExpTransform()]
        self._logarithm: NormalPosterior | None = None

    @property
    def base_dist(self) -> NormalPosterior:  # type: ignore[override]
        if self._logarithm is None:
            value, spread = self.inputs
            family = BoundedNormalPosterior if self.constants else NormalPosterior
            self._logarithm = family((value + _TINY).log(), spread, *self.constants)
            self._logarithm.in_place = self.in_place
        return self._logarithm

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return LogNormal(table[0], table[1].sqrt(), validate_args=False)

    @classmethod
    def adopt(cls, distribution: Distribution) -> Posterior | None:
        if type(distribution) is LogNormal or isinstance(distribution, LogNormalPosterior):
            return LogNormalPosterior(widen(distribution.loc).exp(), widen(distribution.scale))
        return None

    def expand(self, batch_shape: Any, _instance: Any = None) -> LogNormal:
        return LogNormal(self.loc.expand(batch_shape), self.scale.expand(batch_shape), validate_args=False)

    def is_as_built(self) -> bool:
        return self._logarithm is None

    def draw(self) -> Tensor:
        return standard.normal(self.centre)

    def code(self, noise: Tensor) -> Tensor:
        logarithm = self.base_dist.code(noise)
        return logarithm.exp_() if self.in_place else logarithm.exp()

    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.base_dist.divergence(table)

    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        grad_logarithm = self.code(noise).mul_(grad_code)
        grad_loc, grad_spread = self.base_dist.gradients(noise, table, grad_logarithm, grad_kl)
        return [grad_loc.div_(torch.add(self.centre, _TINY, out=grad_logarithm)), grad_spread]

    def first_divergence(self) -> Tensor:
        return _divergence_at_any_scale(self.loc, self.scale, torch.ones_like(self.loc))


class SignedLogNormal(Distribution):
    """A sign of −1, 0 or 1, times a log-normal magnitude.

    Args:
        loc: The mean of the magnitude's logarithm.
        scale: Its standard deviation.
        sign_probs: The probabilities of −1, 0 and 1, on a last axis of size 3.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real

    def __init__(self, loc: Tensor, scale: Tensor, sign_probs: Tensor) -> None:
        super().__init__(loc.shape, validate_args=False)
        self.loc = loc
        self.scale = scale
        self.sign_probs = sign_probs

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SignedLogNormal":
        sign_probs = self.sign_probs.expand(*batch_shape, _SIGNS)
        return SignedLogNormal(self.loc.expand(batch_shape), self.scale.expand(batch_shape), sign_probs)

    @property
    def log_magnitude(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        mean_sign = self.sign_probs[..., 2] - self.sign_probs[..., 0]
        return mean_sign * (self.loc + self.scale.square() / 2).exp()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        sign = Categorical(self.sign_probs, validate_args=False).sample(sample_shape) - 1
        return sign * self.log_magnitude.sample(sample_shape).exp()

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density, or at an exact zero the log-probability."""
        negative, zero, positive = self.sign_probs.log().unbind(-1)
        log_value = torch.where(value == 0, 1, value.abs()).log()
        density = torch.where(value > 0, positive, negative) + self.log_magnitude.log_prob(log_value) - log_value
        return torch.where(value == 0, zero, density)


@register_kl(SignedLogNormal, SignedLogNormal)
def _kl(p: SignedLogNormal, q: SignedLogNormal) -> Tensor:
    signs = (torch.xlogy(p.sign_probs, p.sign_probs) - p.sign_probs * q.sign_probs.log()).sum(-1)
    return signs + (1 - p.sign_probs[..., 1]) * kl_divergence(p.log_magnitude, q.log_magnitude)


class SignedPosterior(SignedLogNormal, Posterior):
    """value · exp(α ε − α² / 2), whose mean is `value`.

    A prior's rows are the mean and the variance of the log-magnitude, and then the probabilities of −1, 0 and 1.
    The noise leaves the sign alone, so the sign is charged in full, and a zero is charged nothing more.
    """

    rows = NormalPosterior.rows + _SIGNS
    centred = staticmethod(NormalPosterior.centred)
    least_size: Tensor | None = None

    def __init__(self, value: Tensor, scale: Tensor) -> None:
        Distribution.__init__(self, value.shape, validate_args=False)
        self.inputs = value, scale
        self.centre = value
        self._scale: Tensor | None = scale

    @property
    def scale(self) -> Tensor:  # type: ignore[override]
        assert self._scale is not None
        return self._scale

    @property
    def loc(self) -> Tensor:  # type: ignore[override]
        value = self.centre
        if not self.in_place:
            value = value.where(self._is_large() > 0, value.detach())
        return value.abs().add_(_TINY).log_().addcmul_(self.scale, self.scale, value=-0.5)

    @property
    def sign(self) -> Tensor:
        return self.centre.detach().sign()

    @property
    def sign_probs(self) -> Tensor:  # type: ignore[override]
        return F.one_hot(self.sign.long() + 1, _SIGNS).to(self.centre.dtype)

    @staticmethod
    def table(free: Tensor) -> Tensor:
        return torch.cat([NormalPosterior.table(free), free[2:].softmax(0)])

    @staticmethod
    def prior(table: Tensor) -> Distribution:
        return SignedLogNormal(table[0], table[1].sqrt(), smooth(table[2:], _SIGNS).movedim(0, -1))

    @classmethod
    def adopt(cls, distribution: Distribution) -> Posterior | None:
        if isinstance(distribution, SignedPosterior):
            return SignedPosterior(distribution.centre, distribution.scale)
        return None

    def draw(self) -> Tensor:
        return standard.normal(self.centre)

    def code(self, noise: Tensor) -> Tensor:
        # Not through log |value|, so that an exact zero still gets a gradient.
        factor = self._factor(noise)
        return factor.mul_(self.centre) if self.in_place else factor * self.centre

    def _factor(self, noise: Tensor) -> Tensor:
        exponent = torch.add(noise, self.scale, alpha=-0.5)
        return exponent.mul_(self.scale).exp_() if self.in_place else (exponent * self.scale).exp()

    def _is_large(self, out: Tensor | None = None) -> Tensor:
        """1 for a feature that is not small beside its position's others or the prior's, and 0 for one that is."""
        value = self.centre.detach()
        size = root_mean_square(value, self.in_place)
        size = size if self.least_size is None else size.maximum(self.least_size)
        return torch.abs(value, out=out).gt_(_SMALL_FEATURE * size)

    def divergence(self, table: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The normal KL of each log-magnitude that is not an exact zero, less the log-probability of each sign."""
        mean, variance = table[0], table[1]
        negative, zero, positive = smooth(table[2:], _SIGNS).log()
        sign = self.sign
        live = sign.abs()
        loc = self.loc.mul_(live)
        spread = second_moment(loc, self.scale, mean).mul_(live)
        for_each_live = (variance.log() - 1 - positive - negative) / 2 + zero
        kl = -(self.scale.log().mul_(live).sum(-1) + zero.sum())
        with no_autocast(sign):
            kl = add_weighted_sum(kl, spread, variance.reciprocal(), 0.5)
            kl = add_weighted_sum(kl, live, for_each_live)
            kl = add_weighted_sum(kl, sign, negative - positive, 0.5)
        return kl, [loc, spread, sign, live]

    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        """With ℓ = log |x| − α² / 2: dKL/dℓ = (ℓ − m) / v, and dKL/dα = α / v − 1 / α − α · dKL/dℓ."""
        value, scale = self.centre, self.scale
        mean, variance = table[0], table[1]
        grad_kl = self.sign.abs_().mul_(grad_kl.unsqueeze(-1))
        grad_loc = self.loc.sub_(mean).div_(variance).mul_(grad_kl)
        grad_value = self._factor(noise).mul_(grad_code)
        # Through the sample, the gradient of α is grad_value · x · (ε − α).
        grad_scale = (value * noise).mul_(grad_value).addcdiv_(grad_kl, scale, value=-1)
        times_scale = grad_kl.div_(variance).sub_(grad_loc).addcmul_(grad_value, value, value=-1)
        grad_scale.addcmul_(times_scale, scale)
        # A small feature's quotient is dropped, and a zero's is 0 / 0.
        through_the_rate = grad_loc.mul_(self._is_large(out=times_scale)).div_(value).nan_to_num_(0, 0, 0)
        return [grad_value.add_(through_the_rate), grad_scale]

    @staticmethod
    def typical_size(table: Tensor) -> Tensor:
        return (table[0] + table[1].sqrt()).mean().exp()

    @staticmethod
    def pooled(tables: Tensor, shares: Tensor) -> Tensor:
        live = shares[:, None] * (1 - tables[3]).clamp_min(_TINY)
        return torch.cat([NormalPosterior.pooled(tables, live / live.sum(0)), shares @ tables[2:]])

    @staticmethod
    def refit(means: Tensor, table: Tensor) -> Tensor:
        sign, live = means[2], means[3]
        # A unit that was zero throughout has means of zero, and keeps its moments. A NaN stays one.
        moments = torch.where(live > 0, means[:2] / live, means[:2] + table[:2])
        return torch.cat([moments, torch.stack([(live - sign) / 2, 1 - live, (live + sign) / 2])])

    def first_divergence(self) -> Tensor:
        signs = self.centre.shape[-1] * math.log(_SIGNS)
        return _divergence_at_any_scale(self.loc, self.scale, self.sign.abs()) + signs


class RelativeSignedPosterior(LowRankNoise, SignedPosterior):
    """The same, where α is a bounded low-rank function of the value. α is worked out only when it is needed."""

    def __init__(self, features: Tensor, weights: Tensor, max_std: float, least_size: Tensor | None) -> None:
        Distribution.__init__(self, features.shape, validate_args=False)
        self.inputs = features, weights
        self.constants = max_std, least_size
        self.least_size = least_size
        self.centre = features
        self._scale = None

    @property
    def scale(self) -> Tensor:  # type: ignore[override]
        if self._scale is None:
            with no_autocast(self.centre):
                self._scale = bounded_std(self.network.level(), self.constants[0], self.in_place)
        return self._scale

    def is_as_built(self) -> bool:
        return self._scale is None

    def gradients(self, noise: Tensor, table: Tensor, grad_code: Tensor, grad_kl: Tensor) -> list[Tensor]:
        grad_features, grad_scale = super().gradients(noise, table, grad_code, grad_kl)
        return self.network.backward(through_bounded_std(grad_scale, self.scale, self.constants[0]), grad_features)


def _divergence_at_any_scale(loc: Tensor, scale: Tensor, live: Tensor) -> Tensor:
    """The prior is a mixture of log N(m, 1) over all m. Each position pays for its best m, and for naming it."""
    best_mean = (loc * live).sum(-1, keepdim=True) / live.sum(-1, keepdim=True).clamp_min(1)
    each_unit = (second_moment(loc, scale, best_mean) - 1) / 2 - scale.log()
    return (each_unit * live).sum(-1) + cost_of_a_scale(loc.shape[-1])
