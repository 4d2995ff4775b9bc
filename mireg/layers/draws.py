"""Standard noise for a batch of codes. Every scalar gets a draw of its own."""

import torch
from torch import Tensor

from .._utils.ranks import process_rank


def normal(like: Tensor) -> Tensor:
    # torch draws several times faster into contiguous memory, so an NCHW map is filled in its own order.
    if like.ndim > 2 and not like.is_contiguous() and like.movedim(-1, 1).is_contiguous():
        return _for_this_rank(torch.randn_like(like.movedim(-1, 1))).movedim(1, -1)
    return _for_this_rank(torch.randn_like(like))


def uniform(like: Tensor) -> Tensor:
    return _for_this_rank(torch.rand_like(like))


def _for_this_rank(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
