"""How the layers set their noise."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formulas import root_mean_square
from ..runtime import no_autocast

_RANK = 16


class NoiseLevel(nn.Module):
    """A log-scale for each unit of a same-width layer, as a low-rank function of the input's direction.

    The input is divided by its root mean square, so the level needs no batch statistics, and starts alike at any
    scale of the features. A tanh bounds it smoothly for every input.

    Args:
        features: The width.
        start: The level at first.
        relative: Whether to add the logarithm of that root mean square. Its weight starts at 1 and is learned,
            because noise that follows the input's size also reveals it, which would put a floor under the rate.
    """

    def __init__(self, features: int, start: float, relative: bool) -> None:
        super().__init__()
        self.start = start
        self.down = nn.Parameter(torch.empty(_RANK, features))
        self.up = nn.Parameter(torch.empty(features, _RANK))
        self.bias = nn.Parameter(torch.empty(features))
        self.size_bias = nn.Parameter(torch.empty(features)) if relative else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.down, std=0.5 * self.down.shape[1] ** -0.5)
        nn.init.normal_(self.up, std=0.01)
        nn.init.constant_(self.bias, self.start)
        if self.size_bias is not None:
            nn.init.zeros_(self.size_bias)  # The weight less 1, so that weight decay keeps the noise relative.

    def forward(self, x: Tensor) -> Tensor:
        """The level as a matrix with one row a position. It is no view, so the caller can overwrite it cheaply."""
        rows, up = x.flatten(0, -2), self.up.to(x.dtype)
        size = root_mean_square(rows) + 1e-8
        with no_autocast(x):
            hidden = (F.linear(rows, self.down.to(x.dtype)) / size).tanh()
            if self.size_bias is not None:  # As one more column, it costs no pass over the full width.
                hidden = torch.cat([hidden, size.log()], 1)
                up = torch.cat([up, 1 + self.size_bias.to(x.dtype).unsqueeze(1)], 1)
            return F.linear(hidden, up, self.bias.to(x.dtype))


def bounded_std(level: Tensor, maximum: float) -> Tensor:
    """Squash `level` smoothly into [maximum / 10,000, maximum]."""
    return level.sigmoid().mul(maximum * (1 - 1e-4)).add_(maximum * 1e-4)
