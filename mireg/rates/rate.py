"""The rate of each example, for users."""

from typing import Any

from torch import Tensor

from .._utils.names import match_name
from .reading import Reading


def rate(output: Any, *, mask: Tensor | None = None, layer: str | None = None, positions: bool = False) -> Tensor:
    """The rate of each example, in nats: an upper bound, on average, on the information that the layers pass.

    Like the penalty, it updates a marginal prior: once for each forward in training mode, if gradients are on.

    Args:
        output: What the model returned, or a tensor computed from it row by row.
        mask: Of shape `(batch,)` or `(batch, *positions)`, true where it counts.
        layer: The name of one bottleneck, or a dotted part of it. Without it, the rates of all are added.
        positions: Give one layer's rate at each of its pixels or tokens, with zeros for padding.

    Returns:
        A differentiable tensor of shape `(batch,)` or `(batch, *positions)`, in float32 or wider.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3))
        >>> logits = model(torch.randn(2, 5, 4))
        >>> mireg.rate(logits).shape, mireg.rate(logits, positions=True).shape
        (torch.Size([2]), torch.Size([2, 5]))
    """
    reading = Reading(output, mask)
    reading.require_gradient()
    layers = {call.layer.name: call.layer for call, _ in reading.charges}
    chosen = [] if layer is None else [layers[match_name(layer, layers)]]
    rates = _at_positions(reading, chosen) if positions else reading.rates(chosen)
    reading.update_priors()
    return rates


def _at_positions(reading: Reading, layers: list[Any]) -> Tensor:
    charges = [charge for charge in reading.charges if not layers or charge.call.layer in layers]
    if len(charges) > 1:
        names = [call.layer.name for call, _ in charges]
        raise ValueError(
            f"`positions=True` takes one call of one layer, and the forward ran {names}. Choose one with `layer=`."
        )
    (charge,) = charges
    if not reading.is_the_output():
        raise ValueError("`positions=True` takes the model's own output, and not a tensor that was computed from it.")
    return charge.kl().movedim(charge.call.batch_axis or 0, 0)
