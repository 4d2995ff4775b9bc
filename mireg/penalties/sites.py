"""What each layer passed in a batch, and how a penalty is spread over the terms of a loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..rates.reading import Count, Forward, MaskedCall, total
from ..rates.record import Layer


class Site(NamedTuple):
    layer: Layer
    nats: Tensor
    calls: list[MaskedCall]

    def scalars(self) -> Count:
        scalars = at_least_one(total(each.positions() for each in self.calls) * self.layer.out_features)
        return scalars.to(self.nats.device) if isinstance(scalars, Tensor) else scalars


def sites_of(forwards: list[Forward]) -> list[Site]:
    """In the order in which the layers ran, and on the device of the last."""
    layers: list[Layer] = []  # Older compilers cannot use a layer as a key.
    calls: list[list[MaskedCall]] = []
    for each in (each for forward in forwards for each in forward.calls):
        if each.call.layer not in layers:
            layers.append(each.call.layer)
            calls.append([])
        calls[layers.index(each.call.layer)].append(each)
    device = calls[-1][-1].call.device
    sums = [total(each.nats() for each in group).to(device) for group in calls]
    return list(map(Site, layers, sums, calls))


def by_example(forward: Forward, sites: list[Site], prices: list[Tensor], shares: Tensor) -> Tensor | None:
    """Each example's penalty, shared among its terms. None if the terms are not in the order of the examples."""
    in_order = len(shares) == forward.size or (shares.ndim == 1 and not forward.calls[-1].call.batch_axis)
    if not (in_order and forward.size and shares.numel() % forward.size == 0 and forward.has_whole_examples()):
        return None
    costs = total(price * forward.rates([site.layer]) for site, price in zip(sites, prices, strict=True))
    rows = shares.reshape(forward.size, -1)
    return (rows * (costs / rows.sum(1).clamp_min(1))[:, None]).view(shares.shape)


def shares_of(loss: Tensor, target: object, ignore_index: int | None) -> Tensor:
    """1 for each term of an unreduced loss, and 0 for one whose target is ignored."""
    is_indices = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == loss.shape
    if isinstance(target, Tensor) and is_indices and ignore_index is not None:
        return (target.long() != ignore_index).to(loss)
    return torch.ones_like(loss)


def at_least_one(count: Count) -> Count:
    return count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1)
