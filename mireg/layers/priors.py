"""The standard, learned and marginal priors, for every built-in family."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._utils import checks
from .._utils.precision import widen, without_narrowing
from ..rates import internals
from .posterior import Posterior, sum_over_positions

# The marginal prior averages over all batches at first, and over about this many later.
_MEMORY = 10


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
        return Snapshot(widen(self.moments).clone(), None if self._is_fitted() else self.batches == 0)

    def _is_fitted(self) -> bool:
        """Whether it is known to have seen a batch. Looking waits for the device, so that ends once it has."""
        if torch.compiler.is_compiling():
            return False
        if not self._known_fitted and internals.eager() and not self.batches.is_meta:
            self._known_fitted = bool(self.batches > 0)
        return self._known_fitted

    @torch.no_grad()
    def update(self, posterior: Posterior, snapshot: Snapshot, mask: Tensor | None, sums: list[Tensor] | None) -> None:
        """Move a marginal prior towards the positions in `mask`. `sums` are each example's statistics, if known."""
        if self.moments.itemsize < torch.float32.itemsize:  # FSDP casts buffers behind a module's back.
            self.moments = self.moments.float()
            self.batches = self.batches.float()
        old = self.moments
        table = snapshot.table
        if snapshot.unfitted is not None:
            table = torch.where(snapshot.unfitted, _pooled_fit(posterior, table, mask), table)
            old = torch.where(self.batches == 0, table.to(old.dtype), old)
            sums = None
        fitted = _fit(posterior, table, mask, sums).to(old.dtype)
        new = torch.lerp(old, fitted, (self.batches + 2).clamp_max_(_MEMORY).reciprocal_())
        # An empty or overflowed batch is skipped, as GradScaler skips its step.
        finite = new.sum().abs_() < math.inf
        self.moments.copy_(torch.where(finite, new, self.moments))
        self.batches.add_(finite)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # A running average stalls or overflows in 16 bits, so the buffers survive `model.half()`.
        buffers = {name: without_narrowing(fn)(buffer) for name, buffer in self.named_buffers(recurse=False)}
        super()._apply(fn, recurse)
        for name, buffer in buffers.items():
            setattr(self, name, buffer)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._known_fitted = False

    def extra_repr(self) -> str:
        return repr(self.kind)


def _wide_default_dtype() -> torch.dtype:
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def _fit(posterior: Posterior, table: Tensor, mask: Tensor | None, sums: list[Tensor] | None = None) -> Tensor:
    """The table of this batch alone. A variance is taken around `table`'s mean."""
    positions = posterior.inputs[0].shape[1:-1].numel()
    whole_examples = mask is None or not any(mask.stride()[1:])
    if sums is None or not whole_examples:
        statistics = posterior.divergence(table)[1]
        if not whole_examples:
            assert mask is not None
            sums = [value.where(mask[..., None], 0).flatten(0, -2).sum(0) for value in statistics]
            return posterior.refit(torch.stack(sums) / mask.sum(), table)
        sums = [sum_over_positions(value) for value in statistics]
    if mask is None:
        means = torch.stack([each.mean(0) for each in sums])
    else:
        kept = mask.unsqueeze(1).flatten(1)[:, :1]
        means = torch.stack([each.where(kept, 0).sum(0) for each in sums]) / kept.sum()
    return posterior.refit(means if positions == 1 else means / positions, table)


def _pooled_fit(posterior: Posterior, table: Tensor, mask: Tensor | None) -> Tensor:
    """One set of moments for all units, where a marginal prior starts. It has the scale of the first batch."""
    for _ in range(2):  # The first pass finds the mean, and the second the variance around it.
        table = _fit(posterior, table, mask).mean(-1, keepdim=True).expand(table.shape)
    return table
