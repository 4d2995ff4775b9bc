"""The stochastic layers, one file a family."""

from .base import StochasticBottleneck
from .gaussian import GaussianBottleneck
from .lognormal import LogNormalBottleneck
from .rbm import BernoulliRBMBottleneck

__all__ = ["BernoulliRBMBottleneck", "GaussianBottleneck", "LogNormalBottleneck", "StochasticBottleneck"]
