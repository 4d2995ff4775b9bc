"""Additive Gaussian noise."""

import math

from torch import Tensor, nn

from .. import checks
from ..codes import NormalCode
from ..priors import Prior
from ..runtime import widen
from .base import BuiltInBottleneck
from .noise import NoiseLevel, bounded_std


class GaussianBottleneck(BuiltInBottleneck):
    """The code u = μ(x) + σ(x) ε of a variational classifier (eq. 57).

    Without `latent_features`, μ(x) = x and σ is relative to the root mean square of x, so the layer is a drop-in
    like `nn.Dropout`. With it, μ and σ come from two linear maps, and σ lies between 0.0002 and 2.

    Args:
        in_features: The width of the input.
        latent_features: The width of the code.
        dim: The feature axis.
        prior: "marginal" (running moments of the code), "learned" or "standard" (N(0, 1)).
        initial_noise: Where σ starts in the same-width form, relative to the root mean square.
            0.5 is as loud as dropout 0.2.
        bias: Whether the linear map to μ has a bias.
    """

    def __init__(
        self,
        in_features: int,
        latent_features: int | None = None,
        *,
        dim: int = -1,
        prior: str = "marginal",
        initial_noise: float = 0.5,
        bias: bool = True,
    ) -> None:
        super().__init__(in_features, latent_features, dim=dim)
        checks.positive("initial_noise", initial_noise)
        self.prior = Prior(prior, NormalCode, self.out_features)
        self.noise: nn.Module
        if latent_features is None:
            self.noise = NoiseLevel(in_features, math.log(initial_noise), relative=True)
        else:
            self.encoder = nn.Linear(in_features, latent_features, bias=bias)
            self.noise = nn.Linear(in_features, latent_features)

    def _encode(self, features: Tensor) -> NormalCode:
        if self.latent_features is not None:
            return NormalCode(widen(self.encoder(features)), bounded_std(widen(self.noise(features)), 2.0))
        features = widen(features)
        return NormalCode(features, self.noise(features).exp_().view_as(features))

    def _centre(self, x: Tensor) -> Tensor:
        return self.features(x) if self.latent_features is None else self.encoder(self.features(x))
