"""Standard noise for a batch of codes. Every scalar gets a draw of its own."""

import torch
from torch import Tensor

from .._utils.ranks import process_rank
from ..rates.internals import exporting


def normal(like: Tensor) -> Tensor:
    # torch draws several times faster into contiguous memory, so an NCHW map is filled in its own order.
    if like.ndim > 2 and not like.is_contiguous() and like.movedim(-1, 1).is_contiguous():
        return _normal_like(like.movedim(-1, 1)).movedim(1, -1)
    return _normal_like(like)


def _normal_like(like: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and like.is_cpu and not exporting():
        # The compiler merges equal calls, unless each has an empty tensor of its own.
        return _for_this_rank(_uncompiled_normal(torch.empty(like.shape, dtype=like.dtype, device="cpu")))
    return _for_this_rank(torch.randn_like(like))


@torch.library.custom_op("mireg::normal", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _uncompiled_normal(like: Tensor) -> Tensor:
    """The code that the compiler writes for a CPU draws ten times more slowly."""
    return torch.randn_like(like)


_uncompiled_normal.register_fake(lambda like: torch.empty_like(like))


def uniform(like: Tensor) -> Tensor:
    return _for_this_rank(torch.rand_like(like))


def _for_this_rank(noise: Tensor) -> Tensor:
    """Give each rank other noise, even if all were seeded alike.

    A private generator would do so too, but checkpointing replays only the global one.
    """
    rank = process_rank()
    return noise.roll(rank) if rank else noise
