"""Reload a PEFT adapter that was saved with its bottlenecks."""

from pathlib import Path
from typing import Any

from peft import PeftModel, load_peft_weights
from torch import nn

from ..attaching import lora, track
from ..attaching.checkpoint import descriptions, restore
from ..attaching.placing import placing
from ._hub import download_options

__all__ = ["from_pretrained"]


def from_pretrained(model: nn.Module, name: str | Path, **kwargs: Any) -> PeftModel:
    """Attach the bottlenecks that an adapter was saved with, and load it.

    Args:
        model: The stock model that the adapter is for. It is changed in place.
        name: A folder that `save_pretrained` wrote, or its name on the Hub.
        **kwargs: For `PeftModel.from_pretrained`, such as `is_trainable`.

    Examples:
        >>> import peft
        >>> from mireg.adapters.peft import from_pretrained
        >>> def build():
        ...     return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
        >>> model = mireg.attach(peft.get_peft_model(build(), peft.LoraConfig(target_modules=["0"])))
        >>> model.save_pretrained(folder)
        >>> len(mireg.bottlenecks(from_pretrained(build(), folder)))
        1
    """
    where = download_options(kwargs)
    state = {lora.stock_name(key): value for key, value in load_peft_weights(str(name), "cpu", **where).items()}
    if not descriptions(state):
        raise ValueError(f"{name} was saved without a bottleneck. Load it as usual, and call `mireg.attach`.")
    with placing(model) as place:
        restore(model, state, place)
    return track(PeftModel.from_pretrained(track(model), name, **kwargs))
