"""The other processes of a distributed run."""

import torch
import torch.distributed as dist
from torch import Tensor


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_rank() -> int:
    return dist.get_rank() if distributed() else 0


def average_over_ranks(tensors: list[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one collective on the first tensor's device."""
    if not tensors or not distributed():
        return
    flat = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors])
    dist.all_reduce(flat)
    means = (flat / dist.get_world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view_as(tensor))
