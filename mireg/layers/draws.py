"""Standard noise for a batch of codes."""

import math

import torch
from torch import Tensor

from .._utils.ranks import process_rank

# Drawing is the largest cost of a wide layer. In training, a batch of at least this many values shares its draws.
_SHARE_FROM = 2**15
_MOST_SHARING = 16

Draws = tuple[Tensor, ...]


def normal(like: Tensor, *, shared: bool = False) -> Draws:
    """Standard normal noise for `like`, to be passed to `times`.

    With `shared`, groups of examples in a large batch get the same noise, under independent signs for each unit. Every
    example's noise is still standard normal, and that of two examples is uncorrelated (Wen et al., "Flipout", 2018).
    """
    groups = math.gcd(len(like), _MOST_SHARING) if shared and like.numel() >= _SHARE_FROM else 1
    if groups == 1:
        return (_for_this_rank(_normal_like(like)),)
    noise = _normal_like(like[: len(like) // groups])
    signs = like.new_empty(groups, *[1] * (like.ndim - 1), like.shape[-1]).random_(2).mul_(2).sub_(1)
    return _for_this_rank(noise), _for_this_rank(signs)


def times(x: Tensor, draws: Draws, *, overwrite: bool = False) -> Tensor:
    """`x` times the noise."""
    if len(draws) == 1:
        return x.mul_(draws[0]) if overwrite else x * draws[0]
    noise, signs = draws
    groups = x.unflatten(0, (len(signs), -1))
    if torch.is_grad_enabled():
        return (groups * noise * signs).flatten(0, 1)
    product = x if overwrite else torch.empty_like(x)  # An autograd function must not return a view.
    torch.mul(groups, noise, out=product.view_as(groups)).mul_(signs)
    return product


def uniform(like: Tensor) -> Tensor:
    return _for_this_rank(torch.rand_like(like))


def _normal_like(like: Tensor) -> Tensor:
    """torch draws several times faster into contiguous memory, so an NCHW map is filled in its own order."""
    if like.ndim > 2 and not like.is_contiguous() and like.movedim(-1, 1).is_contiguous():
        return torch.randn_like(like.movedim(-1, 1)).movedim(1, -1)
    return torch.randn_like(like)


def _for_this_rank(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
