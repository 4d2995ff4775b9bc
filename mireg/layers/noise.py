"""How the layers set the level of their noise."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..rates import internals

RANK = 16
_LEAST_SIZE = 1e-8  # It keeps an all-zero position finite.
_LEAST_SHARE = 1e-4  # Of a bounded standard deviation's maximum.


class NoiseLevel(nn.Module):
    """A level for each unit of a same-width layer, as a low-rank function of the input's direction.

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
        self.down = nn.Parameter(torch.empty(RANK, features))
        self.up = nn.Parameter(torch.empty(features, RANK))
        self.bias = nn.Parameter(torch.empty(features))
        self.size_bias = nn.Parameter(torch.empty(features)) if relative else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.down, std=0.5 * self.down.shape[1] ** -0.5)
        nn.init.normal_(self.up, std=0.01)
        nn.init.constant_(self.bias, self.start)
        if self.size_bias is not None:
            nn.init.zeros_(self.size_bias)  # The weight less 1, so that weight decay keeps the noise relative.

    def forward(self) -> Tensor:
        """The weights as one matrix for `LowRank`. It is a copy, so a posterior can use it after they have changed."""
        rows = [self.down, self.up.T, self.bias[None]]
        return torch.cat(rows if self.size_bias is None else [*rows, 1 + self.size_bias[None]])


class LowRank(NamedTuple):
    """`NoiseLevel` at work: level = [tanh(down · x / size), 1, log size] · up, where size is the root mean square."""

    features: Tensor
    down: Tensor
    up: Tensor
    size: Tensor
    direction: Tensor  # The argument of the tanh.
    hidden: Tensor

    @staticmethod
    def of(features: Tensor, weights: Tensor, narrow: tuple[Tensor, ...] = ()) -> "LowRank":
        """`narrow` are the last three fields, if they are known."""
        down, up = weights.split([RANK, len(weights) - RANK])
        if narrow:
            return LowRank(features, down, up, *narrow)
        size = root_mean_square(features, plus=_LEAST_SIZE)
        direction = project(features, down.T) / size
        columns = [direction.tanh(), torch.ones_like(size)]
        if len(up) > RANK + 1:
            columns.append(size.log())
        return LowRank(features, down, up, size, direction, torch.cat(columns, -1))

    @property
    def narrow(self) -> tuple[Tensor, ...]:
        return self.size, self.direction, self.hidden

    def level(self) -> Tensor:
        """A new tensor in the features' layout."""
        if torch.is_grad_enabled() or self.features.ndim == 2 or not internals.eager():
            return self.hidden @ self.up
        if not _is_channels_first(self.features):
            level = torch.empty_like(self.features, memory_format=torch.contiguous_format)
            torch.mm(self.hidden.flatten(0, -2), self.up, out=level.flatten(0, -2))
            return level
        level = torch.empty_like(self.features)
        torch.bmm(_for_each_example(self.up.T, level), _by_example(self.hidden).mT, out=_by_example(level).mT)
        return level

    def backward(self, grad_level: Tensor, grad_features: Tensor) -> list[Tensor]:
        """The gradients of the features and of the weights. The first is added to `grad_features`, in place."""
        grad_hidden = project(grad_level, self.up.T)
        grad_direction = torch.ops.aten.tanh_backward(grad_hidden[..., :RANK], self.hidden[..., :RANK])
        grad_minus_log_size = (grad_direction * self.direction).sum(-1, keepdim=True)
        if len(self.up) > RANK + 1:
            grad_minus_log_size -= grad_hidden[..., -1:]
        # d log size / dx = x / (width · size²)
        slope = grad_minus_log_size.div_(self.size.square())
        grad_features.addcmul_(self.features, slope, value=-1 / self.features.shape[-1])
        grad_projection = grad_direction.div_(self.size)
        _add_product(grad_features, grad_projection, self.down)
        grad_down = _sum_of_outer_products(grad_projection, self.features)
        grad_up = _sum_of_outer_products(self.hidden, grad_level)
        return [grad_features, torch.cat([grad_down, grad_up])]


class LowRankNoise:
    """For a posterior whose `inputs` are the features and the weights of a `NoiseLevel`."""

    inputs: tuple[Tensor, ...]
    _network: LowRank | None = None

    @property
    def network(self) -> LowRank:
        if self._network is None:
            self._network = LowRank.of(self.inputs[0], self.inputs[1])
        return self._network

    def worth_saving(self) -> tuple[Tensor, ...]:
        return self.network.narrow

    def restore(self, saved: tuple[Tensor, ...]) -> None:
        self._network = LowRank.of(self.inputs[0], self.inputs[1], saved)


def bounded_std(level: Tensor, maximum: float, *, overwrite: bool = False) -> Tensor:
    """Squash `level` smoothly into [maximum / 10,000, maximum]."""
    least = maximum * _LEAST_SHARE
    if torch.is_grad_enabled():
        return level.sigmoid() * (maximum - least) + least
    share = level.sigmoid_() if overwrite else level.sigmoid()
    return share.mul_(maximum - least).add_(least)


def through_bounded_std(grad_std: Tensor, std: Tensor, maximum: float) -> Tensor:
    """The gradient of `bounded_std`'s level. Both arguments are overwritten."""
    span = maximum * (1 - _LEAST_SHARE)
    above_the_least = std.sub_(maximum * _LEAST_SHARE)
    grad_std.mul_(above_the_least)
    return grad_std.addcmul_(grad_std, above_the_least, value=-1 / span)


def root_mean_square(x: Tensor, plus: float = 0.0) -> Tensor:
    if _is_channels_first(x):  # torch's norm is several times slower across a strided axis.
        norm = x.square().sum(-1, keepdim=True).sqrt_()
    else:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.rsub(norm, plus, alpha=-1 / math.sqrt(x.shape[-1]))  # One operation for plus + norm / √width.


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`, without copying an NCHW map into another layout."""
    if _is_channels_first(x):
        return torch.bmm(_by_example(x), _for_each_example(matrix, x)).view(*x.shape[:-1], matrix.shape[1])
    return x @ matrix


def add_weighted_sum(total: Tensor, x: Tensor, weights: Tensor, factor: float = 1.0) -> Tensor:
    """total + factor · Σ x · weights, over the last axis."""
    if x.ndim == 2 and len(x):  # Without rows, addmv does not broadcast.
        return torch.addmv(total, x, weights, alpha=factor)
    return torch.add(total, project(x, weights[:, None]).squeeze(-1), alpha=factor)


def _add_product(total: Tensor, narrow: Tensor, matrix: Tensor) -> None:
    if _is_channels_first(total):
        _by_example(total).mT.baddbmm_(_for_each_example(matrix.T, total), _by_example(narrow).mT)
    elif total.is_contiguous():
        total.flatten(0, -2).addmm_(narrow.flatten(0, -2), matrix)
    else:
        total += narrow @ matrix


def _sum_of_outer_products(narrow: Tensor, wide: Tensor) -> Tensor:
    if _is_channels_first(wide):
        return torch.bmm(_by_example(narrow).mT, _by_example(wide)).sum(0)
    return narrow.flatten(0, -2).T @ wide.flatten(0, -2)


def _is_channels_first(x: Tensor) -> bool:
    """Whether `x` has its units last, but lies in memory as an NCHW map does."""
    if x.ndim == 2 or torch.is_grad_enabled() or torch.compiler.is_compiling() or x.is_contiguous():
        return False
    return x.movedim(-1, 1).is_contiguous()


def _by_example(x: Tensor) -> Tensor:
    return x.flatten(1, -2)


def _for_each_example(matrix: Tensor, batch: Tensor) -> Tensor:
    return matrix.expand(len(batch), -1, -1)
