"""The standard, learned and marginal priors, for every built-in family."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._utils import checks
from .._utils.precision import constant, widen
from ..rates import internals
from .posterior import Posterior

# The marginal prior averages over all batches at first, and over about this many later.
_MEMORY = 10
_BLANK = 1e-7  # The size of a code that is all noise around exact zeros lies below this.


class Snapshot(NamedTuple):
    """The prior as it was during one forward, whatever happens to it before the loss."""

    table: Tensor
    #: Whether a marginal prior had seen no batch. None if it is known to have seen one.
    unfitted: Tensor | None


class Prior(nn.Module):
    """A factorized prior. Calling it gives a `torch.distributions.Distribution`."""

    moments: Tensor
    batches: Tensor

    def __init__(self, kind: str, family: type[Posterior], units: int) -> None:
        super().__init__()
        checks.one_of("prior", kind, ("standard", "learned", "marginal"))
        self.kind = kind
        self.family = family
        self.shape = family.rows, units
        if kind == "learned":
            # Flat, and named so, because that is what timm and transformers exempt from weight decay.
            self.bias = nn.Parameter(torch.empty(family.rows * units))
        else:
            self.register_buffer("moments", torch.empty(self.shape, dtype=_wide_default_dtype()))
        if kind == "marginal":
            self.register_buffer("batches", torch.empty((), dtype=_wide_default_dtype()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._known_fitted = False
        self._updates = 0
        for tensor in (*self.parameters(), *self.buffers()):
            nn.init.zeros_(tensor)
        if self.kind != "learned":
            self.moments.copy_(self.family.table(self.moments))

    def forward(self) -> Distribution:
        return self.family.prior(self.snapshot().table)

    def snapshot(self) -> Snapshot:
        if self.kind == "learned":
            return Snapshot(self.family.table(widen(self.bias).view(self.shape)), None)
        if self.kind == "standard":
            return Snapshot(widen(self.moments), None)
        return Snapshot(widen(self.moments).clone(), None if self.is_fitted() else self.batches == 0)

    def is_fitted(self) -> bool:
        """Whether it is known to have seen a batch. Looking waits for the device, so that ends once it has."""
        if torch.compiler.is_compiling():
            return False
        if not self._known_fitted and internals.eager() and not self.batches.is_meta:
            self._known_fitted = bool(self.batches > 0)
        return self._known_fitted

    def typical_size(self) -> Tensor:
        """Of a feature, without a gradient."""
        table = self.snapshot().table.detach() if self.kind == "learned" else widen(self.moments)
        return self.family.typical_size(table)

    def update(self, fitted: Tensor, start: Tensor | None, rebind: bool) -> None:
        """Move a marginal prior towards the table of one batch.

        Args:
            fitted: That table.
            start: Where the prior starts if it has seen no batch.
            rebind: Leave the old buffer as it is, because a compiled graph may have saved it.
        """
        moments, batches = self.moments, self.batches
        if moments.itemsize < torch.float32.itemsize:  # FSDP casts buffers behind a module's back.
            self.moments = moments = moments.float()
            self.batches = batches = batches.float()
        if start is None and not rebind and self._has_settled():  # The same, in fewer operations.
            moments.addcmul_((fitted - moments).nan_to_num_(0, 0, 0), constant(1 / _MEMORY, moments))
            batches.add_(1)
            return
        old = moments if start is None else torch.where(batches == 0, start.to(moments.dtype), moments)
        new = old.addcmul(fitted.to(old.dtype) - old, (batches + 2).clamp_max_(_MEMORY).reciprocal_())
        # An empty or overflowed batch is skipped, as GradScaler skips its step. So is a first batch that is blank.
        usable = new.sum().abs_() < math.inf
        if start is not None:
            usable &= self.family.typical_size(new) > _BLANK
        if rebind:
            self.moments = torch.where(usable, new, moments)
            self.batches = batches + usable
        else:
            moments.copy_(torch.where(usable, new, moments))
            batches.add_(usable)

    def _has_settled(self) -> bool:
        """Whether it has had so many updates that each has the final weight. Looking at `batches` would wait."""
        if torch.compiler.is_compiling():
            return False
        if self._updates <= 2 * _MEMORY:
            self._updates += 1
        return self._updates > 2 * _MEMORY

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._known_fitted = False
        self._updates = 0

    def extra_repr(self) -> str:
        return repr(self.kind)


def _wide_default_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def is_by_example(mask: Tensor | None) -> bool:
    """Whether a mask keeps or drops each index on its first axis whole."""
    return mask is None or not any(mask.stride()[1:])


def fit(posterior: Posterior, table: Tensor, mask: Tensor | None) -> Tensor:
    """The table of this batch alone. A variance is taken around `table`'s mean."""
    statistics = posterior.divergence(table)[1]
    if mask is None:
        means = [value.flatten(0, -2).mean(0) for value in statistics]
    else:
        means = [value.where(mask[..., None], 0).flatten(0, -2).sum(0) / mask.sum() for value in statistics]
    return posterior.refit(torch.stack(means), table)


def fit_to_sums(
    family: type[Posterior], sums: list[Tensor], shape: torch.Size, table: Tensor, mask: Tensor | None
) -> Tensor:
    """The same from each example's sums of the statistics, for a mask that `is_by_example`."""
    stacked = torch.stack(sums)
    if mask is None:
        means = stacked.mean(1)
    else:
        kept = mask.unsqueeze(1).flatten(1)[:, :1]
        means = stacked.where(kept, 0).sum(1) / kept.sum()
    return family.refit(means if len(shape) == 1 else means / shape[1:].numel(), table)


def pooled_fit(posterior: Posterior, table: Tensor, mask: Tensor | None) -> Tensor:
    """One set of moments for all units, where a marginal prior starts. It has the scale of the first batch."""
    for _ in range(2):  # The first pass finds the mean, and the second the variance around it.
        table = fit(posterior, table, mask).mean(-1, keepdim=True).expand(table.shape)
    return table
