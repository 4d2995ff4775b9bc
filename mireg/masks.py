"""Which examples and positions are charged."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .record import Call


def positions_in_use(model: nn.Module, inputs: dict[str, Any], outputs: list[Tensor], call: "Call") -> Tensor | None:
    """What a transformers-style forward says about the tokens of a call: its padding, or the one token it reads."""
    if call.layer.at_head and "score" in call.layer.name.split(".") and hasattr(model, "config"):
        logits = next((tensor for tensor in outputs if tensor.ndim), None)
        if logits is not None and logits.ndim == 2:
            return _last_token(model.config, inputs.get("input_ids"), call)
    mask = inputs.get("attention_mask")
    return mask.bool() if isinstance(mask, Tensor) and mask.shape == call.shape else None


def _last_token(config: Any, ids: Tensor | None, call: "Call") -> Tensor:
    """A decoder's sequence head scores every token, and the model keeps the last one that is not padding."""
    index = torch.arange(call.shape[1], device=call.code.anchor.device).expand(call.shape)
    pad = config.get_text_config().pad_token_id
    real = index if ids is None or pad is None else index * (ids != pad)
    return index == real.amax(-1, keepdim=True)


def labelled(target: Any, ignore_index: int | None) -> Tensor | None:
    """The entries of a class-index target that count."""
    if ignore_index is None or not isinstance(target, Tensor) or target.dtype != torch.long or not target.ndim:
        return None
    return target != ignore_index


def by_example(mask: Tensor) -> Tensor:
    """The examples with a position that counts."""
    return mask.flatten(1).any(1) if mask.ndim > 1 else mask


def check_mask(mask: Tensor, calls: list["Call"], examples: int) -> None:
    shapes = {(examples,), *((examples, *call.shape[1:]) for call in calls)}
    if tuple(mask.shape) not in shapes:
        raise ValueError(f"The mask has shape {tuple(mask.shape)}. Use one of {sorted(shapes)}, True where it counts.")


def combine(call: "Call", mask: Tensor | None, labels: Tensor | None, last: bool) -> Tensor | None:
    """The positions of `call` that its forward, the user's mask and the labels all keep. None keeps all."""
    kept = call.mask
    # Deeper in the model, a token without a label still informs those that have one.
    for extra, by_position in (mask, True), (labels, last or call.layer.at_head):
        if extra is not None:
            if by_position and extra.numel() == call.shape.numel():
                extra = extra.reshape(call.shape)
            else:
                extra = by_example(extra).reshape(call.shape[0], *[1] * (len(call.shape) - 1)).expand(call.shape)
            kept = extra if kept is None else kept & extra
    return kept
