"""The distribution of a signed feature under multiplicative noise."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal, constraints, kl_divergence, register_kl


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
        self.loc, self.scale, self.sign_probs = loc, scale, sign_probs
        super().__init__(loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SignedLogNormal":
        loc, scale = self.loc.expand(batch_shape), self.scale.expand(batch_shape)
        return SignedLogNormal(loc, scale, self.sign_probs.expand(*batch_shape, 3))

    @property
    def log_magnitude(self) -> Normal:
        return Normal(self.loc, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return (self.sign_probs[..., 2] - self.sign_probs[..., 0]) * (self.loc + self.scale.square() / 2).exp()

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
