"""What a prior that follows the batches hides. If they are sorted by class, say, their order tells it the class.

For an exponential family, KL(q ‖ prior) = KL(q ‖ fit) + KL(fit ‖ prior) over a batch, where the fit has the batch's
moments. So those moments show how much more the best single prior would have charged.
"""

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from .._utils.precision import no_autocast
from ..layers.calls import BatchFit
from ..rates.reading import Count

_AT_A_TIME = 64  # Batches.


class Drift:
    """For one layer."""

    def __init__(self) -> None:
        self._pending: list[tuple[BatchFit, Count]] = []
        self._pooled: tuple[Tensor, Tensor] | None = None  # A table, and the positions behind it.
        self._excess: Tensor | float = 0.0

    def add(self, fit: BatchFit, positions: Count) -> None:
        self._pending.append((fit, positions))
        if len(self._pending) == _AT_A_TIME:
            self._fold()

    def hidden_nats(self) -> Tensor:
        self._fold()
        return torch.as_tensor(self._excess).clamp_min(0)

    def _fold(self) -> None:
        if not self._pending:
            return
        fits, counts = zip(*self._pending, strict=True)
        self._pending = []
        family, like = fits[0].family, fits[0].fitted
        as_tensors = {count: like.new_full((), count) for count in set(counts) if isinstance(count, int)}
        positions = torch.stack([as_tensors[each] if isinstance(each, int) else each.to(like) for each in counts])
        charged_under = torch.stack([fit.table for fit in fits], 1)
        tables = family.centred(torch.stack([fit.fitted for fit in fits], 1), charged_under)
        usable = tables.sum((0, 2)).isfinite()
        tables = tables.where(usable[:, None], charged_under.nan_to_num(1))
        positions = positions * usable

        def divergence(tables: Tensor, priors: Tensor) -> Tensor:
            return kl_divergence(family.prior(tables), family.prior(priors.expand_as(tables))).sum(-1)

        with no_autocast(like):
            # A prior that had seen no batch charged by another rule, and followed nothing.
            followed = ~like.new_zeros((), dtype=torch.bool)
            followed = torch.stack([followed if fit.unfitted is None else ~fit.unfitted for fit in fits])
            excess = -(divergence(tables, charged_under) * followed) @ positions
            if self._pooled is not None:
                tables = torch.cat([tables, self._pooled[0][:, None].to(tables)], 1)
                positions = torch.cat([positions, self._pooled[1][None].to(tables)])
            pooled = family.pooled(tables, (positions + 1e-20) / (positions + 1e-20).sum())
            self._excess = self._excess + excess + divergence(tables, pooled[:, None]) @ positions
        self._pooled = pooled, positions.sum()
