"""A uniform sample of a stream of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

_SLACK = 1.25  # A sample is cut back once it is this much too large.
_KEY_BITS = 24  # Few enough for any float to hold.
_MIXERS = 0x2545F491, 0x45D9F3B, 0x119DE1F3


class Sample(NamedTuple):
    """Each row is a random key, an identity and values. Those with the least keys stay uniform in any merge."""

    chunks: tuple[Tensor, ...] = ()

    @staticmethod
    def of(values: Tensor, seed: int, identities: Tensor | None = None) -> "Sample":
        """`identities` are below 2²⁴."""
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        keys = _keys(len(values), seed, values.device).to(values)
        labels = torch.stack([keys, torch.zeros_like(keys) if identities is None else identities.to(values)], 1)
        return Sample((torch.cat([labels, values], 1),))

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def width(self) -> int:
        """Of its rows."""
        return self.chunks[0].shape[1] if self.chunks else 0

    def merge(self, other: "Sample", size: int) -> "Sample":
        chunks = (*self.chunks, *other.chunks)
        merged = Sample(tuple(chunk.to(chunks[0].device) for chunk in chunks))
        return merged.cut_to(size) if merged.size > _SLACK * size or len(chunks) > 64 else merged

    def cut_to(self, size: int) -> "Sample":
        if not self.chunks:
            return self
        rows = torch.cat(self.chunks)
        return Sample((rows[rows[:, 0].argsort(stable=True)[:size]],))

    def rows(self, size: int) -> tuple[Tensor, Tensor]:
        """The identities and the values, in a random order."""
        (rows,) = self.cut_to(size).chunks
        return rows[:, 1].long(), rows[:, 2:]


def _keys(size: int, seed: int, device: torch.device) -> Tensor:
    """A hash of the row and the seed. It is the same on every device, and no number has to be copied there."""
    keys = torch.arange(size, device=device) + seed % 2**31
    for mixer in _MIXERS:
        keys = (keys ^ (keys >> 16)) * mixer % 2**31
    return keys >> (31 - _KEY_BITS)
