"""What a stream of posteriors is reduced to: moments, or a uniform sample.

A summary is a list of flat tensors, so that ranks merge theirs by concatenation, even if one of them has none.
"""

from functools import reduce

import torch
from torch import Tensor

from ..runtime import process_rank
from .moments import Moments
from .pairwise import check_size
from .posteriors import Posteriors, Unservable

Layout = tuple[int, int]  # (fields, units)


class MomentSummary:
    def __init__(self, full: bool) -> None:
        self.full = full

    def restart(self) -> None:
        """Moments have no random state."""

    def describe(self, posteriors: Posteriors) -> tuple[Tensor, Layout]:
        return Moments.of(posteriors, self.full).pack(), (posteriors.values.shape[2], posteriors.values.shape[3])

    def compact(self, parts: list[Tensor], layout: Layout) -> list[Tensor]:
        return [self.read(parts, layout).pack()]

    def read(self, parts: list[Tensor], layout: Layout) -> Moments:
        return reduce(Moments.merge, (each for part in parts for each in Moments.unpack(part, *layout, self.full)))


class Reservoir:
    """Gives each example a random key and keeps those with the smallest keys: a uniform sample that merges."""

    def __init__(self, examples: int, seed: int) -> None:
        self.examples, self.seed, self.batches = examples, seed, 0

    def restart(self) -> None:
        self.batches = 0

    def describe(self, posteriors: Posteriors) -> tuple[Tensor, Layout]:
        values = posteriors.by_example()
        check_size(self.examples, values.shape[2])
        self.batches += 1
        generator = torch.Generator().manual_seed(hash((self.seed, process_rank(), self.batches)))
        keys = torch.rand(len(values), 1, generator=generator, dtype=torch.float64).to(values.device)
        return torch.cat([keys, values.flatten(1)], 1).flatten(), (values.shape[1], values.shape[2])

    def compact(self, parts: list[Tensor], layout: Layout) -> list[Tensor]:
        rows = sum(map(len, parts)) // (1 + layout[0] * layout[1])
        return [self._kept(parts, layout).flatten()] if rows > 1.25 * self.examples else parts

    def read(self, parts: list[Tensor], layout: Layout) -> Tensor:
        return self._kept(parts, layout)[:, 1:].unflatten(1, layout)

    def _kept(self, parts: list[Tensor], layout: Layout) -> Tensor:
        rows = torch.cat(parts).view(-1, 1 + layout[0] * layout[1])
        return rows[rows[:, 0].argsort()[: self.examples]]


def check_layout(before: Layout, now: Layout) -> None:
    if before not in ((0, 0), now):
        raise Unservable(
            f"The code changed from {before[1]} to {now[1]} units, or its family did. "
            'Call `reset()` between models, and use "covariance" or "marginal" for inputs of varying size.'
        )
