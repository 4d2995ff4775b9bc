"""The rate of an output: KL(q(u|x) ‖ prior) in nats, summed over units, positions and layers."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import masks
from .lookup import EXPLICIT_WAY, find_calls
from .record import Call, logits_of


class Charge(NamedTuple):
    """A call, and the positions of it that count."""

    call: Call
    mask: Tensor | None

    def rates(self, learn: bool) -> Tensor:
        """The rate of each example. The first read with `learn` also updates a marginal prior."""
        call, kl = self.call, self.call.kl
        if kl is None:
            learn = learn and torch.is_grad_enabled() and call.differentiable
            kl = call.layer.kl(call, self.mask, update=learn and call.training)
            if learn:
                call.kl = kl
        if self.mask is not None:
            kl = torch.where(self.mask, kl, 0)
        return kl.flatten(1).sum(1) if kl.ndim > 1 else kl


class Batch:
    """The bottleneck calls behind an output, one list for each forward that is concatenated in it."""

    def __init__(
        self, output: Any, mask: Tensor | None = None, labels: Tensor | None = None, layers: Collection[nn.Module] = ()
    ) -> None:
        self.logits = logits_of(output)
        found = find_calls(self.logits, layers)
        self.sizes = [calls[0].shape[0] for calls in found]
        self.examples = sum(self.sizes)
        self._check_rows(found)
        if mask is not None:
            masks.check_mask(mask, found[0], self.examples)
            mask = mask.to(self.logits.device, torch.bool)
        if labels is not None:
            fits = self.examples and labels.numel() % self.examples == 0
            labels = labels.reshape(self.examples, -1).to(self.logits.device) if fits else None
        self.forwards = [
            [Charge(call, masks.combine(call, own_mask, own_labels, call is calls[-1])) for call in calls]
            for calls, own_mask, own_labels in zip(found, self._split(mask), self._split(labels), strict=True)
        ]
        self.charges = [charge for charges in self.forwards for charge in charges]

    def _check_rows(self, found: list[list[Call]]) -> None:
        rows = self.logits.shape[0]
        # More rows than examples are flattened positions.
        fits = rows == self.examples or (rows > self.examples > 0 and rows % self.examples == 0)
        for calls, size in zip(found, self.sizes, strict=True):
            if not fits or any(call.shape[0] != size for call in calls):
                seen = {call.layer.name: call.shape[0] for call in calls}
                raise RuntimeError(
                    f"The output has {rows} rows, but the bottlenecks saw batches of {seen}. A layer needs the batch "
                    f"on its first axis, and the output must not be sliced. {EXPLICIT_WAY}"
                )

    def _split(self, rows: Tensor | None) -> Iterable[Tensor | None]:
        return [rows] * len(self.sizes) if rows is None or len(self.sizes) == 1 else rows.split(self.sizes)

    def rates(self, layers: Collection[nn.Module] = (), learn: bool = False) -> Tensor:
        """The rate of each example in `layers`, or in all."""
        parts = []
        for charges, size in zip(self.forwards, self.sizes, strict=True):
            terms = [charge.rates(learn) for charge in charges if not layers or charge.call.layer in layers]
            parts.append(sum(terms[1:], terms[0]) if terms else torch.zeros(size, device=self.logits.device))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def kept(self) -> Tensor | None:
        """The examples with a position that counts. None means all."""
        if all(charge.mask is None for charge in self.charges):
            return None
        parts = []
        for charges, size in zip(self.forwards, self.sizes, strict=True):
            rows = [masks.by_example(mask) for _, mask in charges if mask is not None]
            if len(rows) < len(charges):
                rows = [torch.ones(size, dtype=torch.bool, device=self.logits.device)]
            parts.append(rows[0] if len(rows) == 1 else torch.stack(rows).any(0))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def require_gradient(self) -> None:
        for call, _ in self.charges:
            if call.training and not call.differentiable and self.logits.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    f"The bottleneck {call.layer.name!r} ran without gradients, so its rate cannot be trained. "
                    "Checkpoint with `use_reentrant=False`, and keep the layer outside `torch.no_grad()`."
                )


def rate(output: Any, *, mask: Tensor | None = None) -> Tensor:
    """The rate of each example, in nats: an upper bound, on average, on the information that the layers pass.

    Args:
        output: What the model returned, or a tensor computed from it row by row.
        mask: Of shape `(batch,)` or `(batch, *positions)`, true where it counts.

    Returns:
        A differentiable tensor of shape `(batch,)`, in float32 or wider.
    """
    batch = Batch(output, mask)
    batch.require_gradient()
    return batch.rates(learn=True)
