"""The small network that sets the noise of a same-width layer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import no_autocast

_RANK = 16
GAIN = 1.0


class NoiseLevel(nn.Module):
    """A noise level for each unit, as a low-rank function of the input's direction.

    The input is divided by its root mean square, so the level is the same at any scale of the features and needs no
    batch statistics. A tanh bounds it smoothly for every input.
    """

    def __init__(self, features: int, start: float) -> None:
        super().__init__()
        self.start = start
        self.down = nn.Parameter(torch.empty(_RANK, features))
        self.up = nn.Parameter(torch.empty(features, _RANK))
        self.bias = nn.Parameter(torch.empty(features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.down, std=0.5 * self.down.shape[1] ** -0.5)
        nn.init.normal_(self.up, std=0.01)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The level, and the root mean square of `x`."""
        size = torch.linalg.vector_norm(x, dim=-1, keepdim=True) / math.sqrt(x.shape[-1]) + 1e-8
        with no_autocast(x):
            hidden = (F.linear(x, self.down.to(x.dtype)) / size).tanh()
            return F.linear(hidden, self.up.to(x.dtype), self.bias.to(x.dtype) * GAIN + self.start), size


def bounded_std(level: Tensor, maximum: float) -> Tensor:
    """Squash `level` smoothly into [maximum / 10,000, maximum]."""
    return level.sigmoid() * (maximum * (1 - 1e-4)) + maximum * 1e-4
