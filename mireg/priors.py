"""The standard, learned and marginal priors, for every built-in family."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from . import checks
from .codes import TableCode
from .runtime import Statistics, no_autocast, widen

# The marginal prior averages over all batches at first, and over about this many later.
_MEMORY = 10


class Snapshot(NamedTuple):
    """The prior as it was during one forward, whatever happens to it before the loss."""

    table: Tensor
    #: Whether a marginal prior had seen no batch. None if it is known to have seen one.
    cold: Tensor | None


class Prior(Statistics):
    """A factorized prior. Calling it gives a `torch.distributions.Distribution`."""

    moments: Tensor
    batches: Tensor

    def __init__(self, kind: str, family: type[TableCode], units: int) -> None:
        super().__init__()
        checks.one_of("prior", kind, ("standard", "learned", "marginal"))
        self.kind, self.family, self.shape = kind, family, (family.rows, units)
        if kind == "learned":
            # Flat, and named so, because that is what timm and transformers exempt from weight decay.
            self.bias = nn.Parameter(torch.empty(family.rows * units))
        else:
            self.register_buffer("moments", torch.empty(self.shape))
        if kind == "marginal":
            self.register_buffer("batches", torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._warm = False  # Only a shortcut past the cold start, which reading `batches` would make a host sync.
        for tensor in (*self.parameters(), *self.buffers()):
            nn.init.zeros_(tensor)
        if self.kind != "learned":
            self.moments.copy_(self.family.table(self.moments))

    def forward(self) -> Distribution:
        return self.family.prior(self.snapshot().table)

    def snapshot(self) -> Snapshot:
        if self.kind == "learned":
            return Snapshot(self.family.table(widen(self.bias).view(self.shape)), None)
        maybe_cold = self.kind == "marginal" and (torch.compiler.is_compiling() or not self._warm)
        return Snapshot(self.moments.clone(), self.batches == 0 if maybe_cold else None)

    def kl(self, code: TableCode, snapshot: Snapshot, mask: Tensor | None, update: bool) -> Tensor:
        """The KL at each position. With `update`, a marginal prior then learns from the positions in `mask`."""
        table = snapshot.table.to(code.anchor.dtype)
        if snapshot.cold is not None:
            table = torch.where(snapshot.cold, _cold_start(code, table, mask), table)
        kl, values = code.kl(table)
        if update and self.kind == "marginal":
            with torch.no_grad():
                self._update(_fit(code, values, table, mask), table, snapshot.cold is not None)
        return kl

    def _update(self, fitted: Tensor, table: Tensor, maybe_cold: bool) -> None:
        old = torch.where(self.batches == 0, table, self.moments) if maybe_cold else self.moments
        new = torch.lerp(old, fitted.to(old.dtype), (self.batches + 2).clamp_max(_MEMORY).reciprocal())
        # An empty or overflowed batch is skipped, as GradScaler skips its step.
        finite = new.sum().abs() < math.inf
        self.moments.copy_(torch.where(finite, new, old))
        self.batches.add_(finite)
        if not torch.compiler.is_compiling():
            self._warm = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._warm = self.kind == "marginal" and not self.batches.is_meta and bool(self.batches > 0)

    def extra_repr(self) -> str:
        return repr(self.kind)


def _fit(code: TableCode, values: list[Tensor], table: Tensor, mask: Tensor | None) -> Tensor:
    rows = code.anchor.shape[:-1].numel()
    weights = table.new_ones(rows) if mask is None else mask.flatten().to(table.dtype)
    with no_autocast(table):
        means = torch.stack([weights @ value.flatten(0, -2) for value in values]) / weights.sum()
    return code.refit(means, table)


@torch.no_grad()
def _cold_start(code: TableCode, table: Tensor, mask: Tensor | None) -> Tensor:
    """One set of moments for all units, from this batch.

    It has the features' scale, and unlike moments by unit it does not make the rate of a lone example zero.
    """
    for _ in range(2):  # The first pass finds the mean, and the second the variance around it.
        pooled = _fit(code, code.kl(table)[1], table, mask).mean(-1, keepdim=True)
        table = torch.where(pooled.sum().isfinite(), pooled, table)
    return table
