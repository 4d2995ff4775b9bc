"""The rate of each example, for users."""

from typing import Any

import torch
from torch import Tensor

from .._utils.names import match_name
from . import internals
from .reading import Forward, read


def rate(output: Any, *, mask: Tensor | None = None, layer: str | None = None, positions: bool = False) -> Tensor:
    """The rate of each example, in nats: an upper bound, on average, on the information that the layers pass.

    Like the penalty, it updates a marginal prior: once for each forward in training mode, if gradients are on.

    Args:
        output: What the model returned, or a reshaped view of all of it.
        mask: Of shape `(batch,)` or `(batch, *positions)`, true where it counts.
        layer: The name of one bottleneck, or a dotted part of it. Without it, the rates of all are added.
        positions: Give one layer's rate at each of its pixels or tokens, with zeros for padding.

    Returns:
        A differentiable tensor of shape `(batch,)` or `(batch, *positions)`, in float32 or wider. The examples are in
        the order in which the layer saw them.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> logits = model(torch.randn(2, 5, 4))
        >>> mireg.rate(logits).shape, mireg.rate(logits, positions=True).shape
        (torch.Size([2]), torch.Size([2, 5]))
    """
    forward = read(output, mask)
    layers = {call.layer.name: call.layer for call, _ in forward.calls}
    chosen = [] if layer is None else [layers[match_name(layer, layers)]]
    rates = _at_positions(forward, chosen) if positions else forward.rates(chosen)
    if torch.is_grad_enabled():
        prepare_to_train([forward])
    return rates


def prepare_to_train(forwards: list[Forward]) -> None:
    """Refuse a rate that has lost its gradient, and let the marginal priors learn."""
    calls = [each for forward in forwards for each in forward.calls if each.call.training]
    for call, _ in calls:
        if call.reentrant:
            raise RuntimeError(
                f"The bottleneck {call.layer.name!r} ran inside a reentrant checkpoint, so its rate cannot be trained. "
                "Checkpoint with `use_reentrant=False`."
            )
    if not internals.transforming():  # Its tensors must not outlive the transform.
        for call, mask in calls:
            if call.differentiable:
                call.update_prior(mask)


def _at_positions(forward: Forward, layers: list[Any]) -> Tensor:
    calls = [each for each in forward.calls if not layers or each.call.layer in layers]
    if len(calls) > 1:
        names = [call.layer.name for call, _ in calls]
        raise ValueError(
            f"`positions=True` takes one call of one layer, and the forward ran {names}. Choose one with `layer=`."
        )
    ((call, mask),) = calls
    return call.kl(mask).movedim(call.batch_axis or 0, 0)
