"""How a layer was attached, as one entry of its state dict."""

import json
from typing import Any

import torch
from torch import Tensor

FORMAT = 1
KEY = "_extra_state"


def encode(attachment: dict[str, Any]) -> Tensor:
    """JSON, with a float for each byte. Floats survive the averaging of state dicts, and integers overflow."""
    text = json.dumps({"format": FORMAT, **attachment})
    return torch.tensor(list(text.encode()), dtype=torch.float32, device="cpu")


def decode(state: Tensor) -> dict[str, Any]:
    try:
        description = json.loads(bytes(state.float().round().long().tolist()))
    except ValueError:
        raise ValueError(
            f"An entry named {KEY!r} describes a bottleneck, and this one is damaged. Average only checkpoints that "
            "were attached alike, with weights that sum to 1, or copy that entry from one of them."
        ) from None
    if (found := description.pop("format")) > FORMAT:
        raise ValueError(f"This checkpoint has format {found}, and this mireg reads up to {FORMAT}. Upgrade mireg.")
    return description


def check_alike(name: str, state: Tensor, attachment: dict[str, Any]) -> None:
    """Refuse the weights of another kind of layer."""
    saved = {} if state.is_meta else decode(state)
    if not (saved and attachment):
        return
    theirs = saved["options"]
    ours = attachment["options"]
    # Options that one side lacks belong to another release, and the weights overwrite the initial noise.
    shared = (theirs.keys() & ours.keys()) - {"initial_noise"}
    if saved["kind"] != attachment["kind"] or any(theirs[option] != ours[option] for option in shared):
        raise ValueError(
            f"{name} was saved as {saved['kind']} with {theirs}, and is attached as {attachment['kind']} with {ours}. "
            "Use `mireg.load` on the stock model."
        )
