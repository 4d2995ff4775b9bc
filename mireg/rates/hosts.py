"""What a transformers model's arguments say about its tokens. In any other model, the same names prove nothing."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._utils import checks
from .._utils.loaders import IGNORE_INDEX
from .._utils.nested import logits_of
from .record import Call, Record


def is_transformers_model(module: nn.Module) -> bool:
    return checks.comes_from(module, "transformers.", "PreTrainedModel")


def describe(record: Record, model: Any, inputs: dict[str, Any], output: Any) -> None:
    """Give each call its padding, unless a model further inside has done so."""
    record.from_host = True
    mask = attention_mask(model, inputs)
    for call in record.calls:
        if call.padding_known or len(call.shape) != 2:
            continue
        call.padding_known = True
        if _scores_every_token(call) and logits_of(output).ndim == 2:
            call.mask = _last_token(model.config, inputs.get("input_ids"), call)
        elif mask is not None and mask.shape == call.shape:
            call.mask = mask.to(call.device, torch.bool)
    if record.calls and isinstance(labels := inputs.get("labels"), Tensor):
        record.calls[-1].host_labels = counted_labels(model, labels)


def attention_mask(model: Any, inputs: dict[str, Any]) -> Tensor | None:
    """The mask of the tokens that the model returns, which are the decoder's if it has one."""
    name = "decoder_attention_mask" if _has_decoder_inputs(model) else "attention_mask"
    mask = inputs.get(name)
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def share_attention_mask(record: Record, masks: list[Tensor]) -> None:
    """In a user's model around a transformers one, use the one mask that was given to it."""
    for call in record.calls:
        fitting = [mask for mask in masks if mask.shape == call.shape]
        if fitting and not call.padding_known and all(mask is fitting[0] for mask in fitting):
            call.padding_known = True
            call.mask = fitting[0].to(call.device, torch.bool)


def _has_decoder_inputs(model: Any) -> bool:
    # The stacks inside an encoder-decoder share its configuration.
    return getattr(model.config, "is_encoder_decoder", False) and hasattr(model.base_model, "decoder")


def _scores_every_token(call: Call) -> bool:
    return call.layer.at_head and "score" in call.layer.name.split(".")


def _last_token(config: Any, ids: Tensor | None, call: Call) -> Tensor:
    """A decoder's sequence head scores every token, and the model keeps the last one that is not padding."""
    index = torch.arange(call.shape[1], device=call.device).expand(call.shape)
    pad = config.get_text_config().pad_token_id
    real = index if ids is None or pad is None else index.where(ids.to(call.device) != pad, 0)
    return index == real.amax(-1, keepdim=True)


def counted_labels(model: Any, labels: Tensor) -> tuple[Tensor | None, Tensor | int]:
    """The labels that the model's own loss averages over."""
    if labels.is_floating_point():
        return None, labels.numel()
    counted = labels != getattr(model.config, "semantic_loss_ignore_index", IGNORE_INDEX)
    if labels.ndim == 2 and model.can_generate() and not _has_decoder_inputs(model):
        counted = F.pad(counted[:, 1:], (0, 1))  # Each position predicts the next one's label.
    return counted, counted.sum()
