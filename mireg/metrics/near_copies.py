"""Notice small clusters of codes that lie far closer to each other than independent examples would.

Among independent points of dimension d, the (k+1)-th neighbour is more than r times as far as the k-th with probability
r^(−kd). Crops, frames and augmented copies leave a gap that is far less likely than that.
"""

import torch
from torch import Tensor

_LARGEST = 16  # A larger cluster is taken to be part of the distribution, as a class is.
_LEAST_EXAMPLES = 4 * _LARGEST
_SKETCH = 64  # Wider codes are projected to this many directions.
_TRIED = 512
_UNLIKELY = 8.0  # In nats: a gap that shows copies.
_LIKELY_A_COPY = 3.0  # A gap that is enough once there are known to be some.
_LEAST_SHARE = 0.15  # Of the examples, with an unlikely gap.
_BLOCK = 1024


def clusters_among(points: Tensor) -> Tensor | None:
    """For distinct points in a random order, numbers that only near-copies share. None if there are too few to tell."""
    if len(points) < _LEAST_EXAMPLES:
        return None
    points = points - points.mean(0)
    if points.shape[1] > _SKETCH:
        generator = torch.Generator("cpu").manual_seed(0)
        points = points @ torch.randn(points.shape[1], _SKETCH, generator=generator, device="cpu").to(points)
    distances = _nearest(points[:_TRIED], points)[0]
    # The dimension comes from the neighbours beyond any cluster, by maximum likelihood.
    ranks = torch.arange(1, 2 * _LARGEST, device=points.device)
    dimension = 1 / (distances.diff() * ranks)[:, _LARGEST:].mean(1).median()

    def gaps(distances: Tensor) -> tuple[Tensor, Tensor]:
        largest = min(_LARGEST, len(points) // _LARGEST) - 1
        return (dimension * distances.diff() * ranks)[:, :largest].max(1)

    if not dimension.isfinite() or (gaps(distances)[0] > _UNLIKELY).float().mean() < _LEAST_SHARE:
        return None
    distances, neighbours = map(torch.cat, zip(*(_nearest(rows, points) for rows in points.split(_BLOCK)), strict=True))
    surprise, last = gaps(distances)
    linked = (surprise > _LIKELY_A_COPY)[:, None] & (torch.arange(2 * _LARGEST, device=points.device) <= last[:, None])
    clusters = _components(linked.nonzero()[:, 0], neighbours[linked], len(points))
    is_small = clusters.bincount()[clusters] <= 2 * _LARGEST
    return clusters.where(is_small, torch.arange(len(points), device=points.device))


def _nearest(rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The log-distances to the nearest other points, and their indices."""
    distances, indices = torch.cdist(rows, points).topk(2 * _LARGEST + 1, largest=False)
    return distances[:, 1:].clamp_min(1e-30).log(), indices[:, 1:]


def _components(first: Tensor, second: Tensor, size: int) -> Tensor:
    """The least index in each point's connected component."""
    labels = torch.arange(size, device=first.device)
    ends, other_ends = torch.cat([first, second]), torch.cat([second, first])
    while not torch.equal(lower := labels.scatter_reduce(0, ends, labels[other_ends], "amin"), labels):
        labels = lower
    return labels
