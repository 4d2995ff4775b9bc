"""What each layer passed in a batch, and the two ways to charge it."""

from typing import NamedTuple

from torch import Tensor

from ..rates.reading import Count, Forward, MaskedCall, total
from ..rates.record import Layer
from .reductions import Reduction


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


def with_a_relative_price(base: Tensor, size: Tensor, strength: Tensor | float, sites: list[Site]) -> Tensor:
    """base + strength · size · nats for each scalar. The size is that of the loss, so no reduction is needed."""
    if isinstance(strength, Tensor):
        size = size * strength.to(size.device)
        strength = 1.0
    for site in sites:
        nats, scalars = site.nats.to(base.device), site.scalars()
        if isinstance(scalars, Tensor):
            base = base + nats * (size * strength / scalars.to(base.device))
        else:
            base = base.addcmul(nats, size, value=strength / scalars)
    return base


def with_a_fixed_price(base: Tensor, beta: Tensor, sites: list[Site], reduction: Reduction, forward: Forward) -> Tensor:
    """base + β · nats, reduced as the loss is. Unreduced terms that are in order get the nats of their own example."""
    shares = reduction.shares
    if shares is not None and reduction.in_order and _has_the_same_terms_for_each(forward, shares):
        costs = beta * forward.rates([site.layer for site in sites])
        rows = shares.reshape(forward.size, -1)
        return base + (rows * (costs.to(rows.device) / rows.sum(1).clamp_min(1))[:, None]).view(shares.shape)
    penalty = (beta * total(site.nats for site in sites)).to(base.device)
    if shares is not None:
        return base + shares * (penalty / at_least_one(reduction.predictions))
    return base + (penalty if reduction.summed else penalty / at_least_one(reduction.predictions))


def _has_the_same_terms_for_each(forward: Forward, shares: Tensor) -> bool:
    batch_first = len(shares) == forward.size or (shares.ndim == 1 and not forward.calls[-1].call.batch_axis)
    return batch_first and forward.size > 0 and shares.numel() % forward.size == 0 and forward.has_whole_examples()


def at_least_one(count: Count) -> Count:
    return count.clamp_min(1) if isinstance(count, Tensor) else max(count, 1)
