"""How the layers set the level of their noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._utils.precision import constant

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
        rows, size_bias = [self.down, self.up.t(), self.bias.unsqueeze(0)], self.size_bias
        return torch.cat(rows if size_bias is None else [*rows, (size_bias + 1).unsqueeze(0)])


class LowRank:
    """`NoiseLevel` at work: level = [tanh(down · x / size), 1, log size] · up, where size is the root mean square.

    The slope of that grows without bound as a position goes blank. So below `least_size` the gradient is scaled by
    size / `least_size`, which holds it at what it was there. Every value stays exact.
    """

    def __init__(
        self, features: Tensor, weights: Tensor, least_size: Tensor | None, in_place: bool, saved: Sequence[Tensor] = ()
    ) -> None:
        self.features = features
        self.down, self.up = weights.split_with_sizes([RANK, weights.shape[0] - RANK])
        self.least_size = least_size
        self.in_place = in_place
        self.size, self.direction, self.hidden = saved or self._hidden_layer()

    def _hidden_layer(self) -> tuple[Tensor, Tensor, Tensor]:
        features = self.features if self.in_place else damped(self.features, self.least_size)
        if self.in_place and not _is_channels_first(features):
            norm = torch.linalg.vector_norm(features, dim=-1, keepdim=True)
            size = torch.add(constant(_LEAST_SIZE, norm), norm, alpha=features.shape[-1] ** -0.5)
        else:
            size = root_mean_square(features, self.in_place) + _LEAST_SIZE
        direction = project(features, self.down.T) / size
        columns = [direction.tanh(), constant(1, size).expand_as(size) if self.in_place else torch.ones_like(size)]
        if self.up.shape[0] > RANK + 1:
            columns.append(size.log())
        return size, direction, torch.cat(columns, -1)

    def level(self) -> Tensor:
        """A new tensor in the features' layout."""
        if not self.in_place or self.features.ndim == 2:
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
        grad_direction = torch.ops.aten.tanh_backward.default(grad_hidden[..., :RANK], self.hidden[..., :RANK])
        grad_minus_log_size = (grad_direction * self.direction).sum(-1, keepdim=True)
        if self.up.shape[0] > RANK + 1:
            grad_minus_log_size -= grad_hidden[..., -1:]
        damped_size = self.size if self.least_size is None else self.size.maximum(self.least_size)
        # d log size / dx = x / (width · size²)
        slope = grad_minus_log_size.div_(self.size * damped_size)
        grad_features.addcmul_(self.features, slope, value=-1 / self.features.shape[-1])
        _add_product(grad_features, grad_direction / damped_size, self.down)
        grad_down = _sum_of_outer_products(grad_direction.div_(self.size), self.features)
        grad_up = _sum_of_outer_products(self.hidden, grad_level)
        return [grad_features, torch.cat([grad_down, grad_up])]


class LowRankNoise:
    """For a posterior whose `inputs` are the features and the weights of a `NoiseLevel`."""

    inputs: tuple[Tensor, ...]
    in_place: bool
    least_size: Tensor | None
    _network: LowRank | None = None

    @property
    def network(self) -> LowRank:
        if self._network is None:
            self.restore(())
        assert self._network is not None
        return self._network

    def worth_saving(self) -> tuple[Tensor, ...]:
        return self.network.size, self.network.direction, self.network.hidden

    def restore(self, saved: Sequence[Tensor]) -> None:
        self._network = LowRank(self.inputs[0], self.inputs[1], self.least_size, self.in_place, saved)


def damped(features: Tensor, least_size: Tensor | None) -> Tensor:
    """The same values, whose gradient is scaled down at positions that are smaller than `least_size`."""
    if least_size is None or not features.requires_grad:
        return features
    values = features.detach()
    share = ((root_mean_square(values) + _LEAST_SIZE) / least_size).clamp_max(1)
    return torch.addcmul(values, features - values, share)


def bounded_std(level: Tensor, maximum: float, in_place: bool) -> Tensor:
    """Squash `level` smoothly into [maximum / 10,000, maximum]. `level` itself is kept."""
    least = maximum * _LEAST_SHARE
    share = level.sigmoid()
    return share.mul_(maximum - least).add_(least) if in_place else share * (maximum - least) + least


def through_bounded_std(grad_std: Tensor, std: Tensor, maximum: float) -> Tensor:
    """The gradient of `bounded_std`'s level. Both arguments are overwritten."""
    span = maximum * (1 - _LEAST_SHARE)
    above_the_least = std.sub_(maximum * _LEAST_SHARE)
    grad_std.mul_(above_the_least)
    return grad_std.addcmul_(grad_std, above_the_least, value=-1 / span)


def root_mean_square(x: Tensor, in_place: bool = False) -> Tensor:
    if in_place and _is_channels_first(x):  # torch's norm is several times slower across a strided axis.
        return x.square().mean(-1, keepdim=True).sqrt_()
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True) / math.sqrt(x.shape[-1])


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`, without copying an NCHW map into another layout."""
    if _is_channels_first(x):
        return torch.bmm(_by_example(x), _for_each_example(matrix, x)).view(*x.shape[:-1], matrix.shape[1])
    return x @ matrix


def add_weighted_sum(total: Tensor, x: Tensor, weights: Tensor, factor: float = 1.0) -> Tensor:
    """total + factor · Σ x · weights, over the last axis."""
    if x.ndim == 2 and x.shape[0]:  # Without rows, addmv does not broadcast.
        return torch.addmv(total, x, weights, alpha=factor)
    return torch.add(total, project(x, weights[:, None]).squeeze(-1), alpha=factor)


def _add_product(total: Tensor, narrow: Tensor, matrix: Tensor) -> None:
    if total.ndim == 2:
        total.addmm_(narrow, matrix)
    elif _is_channels_first(total):
        _by_example(total).mT.baddbmm_(_for_each_example(matrix.T, total), _by_example(narrow).mT)
    elif total.is_contiguous():
        total.flatten(0, -2).addmm_(narrow.flatten(0, -2), matrix)
    else:
        total += narrow @ matrix


def _sum_of_outer_products(narrow: Tensor, wide: Tensor) -> Tensor:
    if wide.ndim == 2:
        return narrow.t().mm(wide)
    if _is_channels_first(wide):
        return torch.bmm(_by_example(narrow).mT, _by_example(wide)).sum(0)
    return narrow.flatten(0, -2).T @ wide.flatten(0, -2)


def _is_channels_first(x: Tensor) -> bool:
    """Whether `x` has its units last, but lies in memory as an NCHW map does."""
    if x.ndim == 2 or torch.compiler.is_compiling() or x.is_contiguous():
        return False
    return x.movedim(-1, 1).is_contiguous()


def _by_example(x: Tensor) -> Tensor:
    return x.flatten(1, -2)


def _for_each_example(matrix: Tensor, batch: Tensor) -> Tensor:
    return matrix.expand(len(batch), -1, -1)
