"""Multiplicative log-normal noise, also known as information dropout."""

import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..codes import LogNormalCode, SignedLogNormalCode
from ..priors import Prior
from ..runtime import widen
from .base import BuiltInBottleneck
from .noise import NoiseLevel, bounded_std


class LogNormalBottleneck(BuiltInBottleneck):
    """The code u = f(x) exp(α(x) ε) of information dropout (eq. 61).

    Without `latent_features`, f(x) is x, scaled so that the mean of u is x. The noise leaves signs and exact zeros
    untouched, so the rate includes what they carry. With it, f is a linear map and a softplus, as in the paper.

    Args:
        in_features: The width of the input.
        latent_features: The width of the code.
        dim: The feature axis.
        prior: "marginal" (running moments of the code), "learned" or "standard" (log N(0, 1), equally likely signs).
        max_std: The upper limit of α.
    """

    def __init__(
        self,
        in_features: int,
        latent_features: int | None = None,
        *,
        dim: int = -1,
        prior: str = "marginal",
        max_std: float = 0.7,
    ) -> None:
        super().__init__(in_features, latent_features, dim=dim)
        checks.positive("max_std", max_std)
        self.max_std = max_std
        self.prior = Prior(prior, SignedLogNormalCode if latent_features is None else LogNormalCode, self.out_features)
        self.noise: nn.Module
        if latent_features is None:
            self.noise = NoiseLevel(in_features, 0.0, relative=False)
        else:
            self.encoder = nn.Linear(in_features, latent_features)
            self.noise = nn.Linear(in_features, latent_features)

    def _encode(self, features: Tensor) -> LogNormalCode | SignedLogNormalCode:
        if self.latent_features is not None:
            return LogNormalCode(self._activation(features), bounded_std(widen(self.noise(features)), self.max_std))
        features = widen(features)
        return SignedLogNormalCode(features, bounded_std(self.noise(features), self.max_std).view_as(features))

    def _activation(self, features: Tensor) -> Tensor:
        return F.softplus(widen(self.encoder(features)))

    def _centre(self, x: Tensor) -> Tensor:
        return self.features(x) if self.latent_features is None else self._activation(self.features(x))
