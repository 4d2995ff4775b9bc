"""Rebuild the bottlenecks that a checkpoint describes."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .attaching import KINDS, place, remove
from .layers import StochasticBottleneck
from .layers.base import read_description
from .sites import Site, join
from .tracking import Model, bottlenecks, track

_SUFFIX = "._extra_state"


def load(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Attach the bottlenecks that `state_dict` was saved with, and load it strictly.

    Args:
        model: The stock architecture. It is changed in place, and returned.
        state_dict: From `model.state_dict()` of an attached model.
    """
    placed = []
    try:
        for site in restore(model, state_dict):
            placed.append(site)
        _check_fit(model.state_dict(), state_dict)
    except BaseException:
        for site in placed:
            remove(model.get_submodule(site.name), site.side)
        raise
    model.load_state_dict(state_dict)
    return track(model) if bottlenecks(model) else model


def descriptions(state_dict: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """How each attached layer was made, by its name in the checkpoint."""
    names = [key.removesuffix(_SUFFIX) for key in state_dict if key.endswith(_SUFFIX)]
    names = [name for name in names if name.rpartition(".")[2].startswith("bottleneck")]
    return {name: found for name in names if (found := read_description(state_dict[name + _SUFFIX]))}


def restore(model: nn.Module, state_dict: Mapping[str, Any]) -> Iterator[Site]:
    """Place each described layer that the model lacks, with fresh weights."""
    present, modules = bottlenecks(model), dict(model.named_modules())
    for name, description in descriptions(state_dict).items():
        site = Site(**description["site"])
        if name.endswith(description["path"]):  # The model that was attached may be part of the one that was saved.
            site.name = join(name.removesuffix(description["path"]).rstrip("."), site.name)
        if site.name not in modules:
            raise ValueError(f"The checkpoint has a bottleneck {site}, and this model has no such module.")
        if name not in present:
            place(model, site, _kind(description["kind"]), description["options"])
            yield site


def _kind(name: str) -> str | type[StochasticBottleneck]:
    if name in KINDS:
        return name
    # A checkpoint never causes an import: it can only name a class that the program has defined.
    classes = [StochasticBottleneck]
    for known in classes:
        classes += known.__subclasses__()
    if matches := [known for known in classes if known.__qualname__ == name]:
        return matches[-1]
    raise ValueError(f"The checkpoint uses the layer class {name}. Import it before loading.")


def _check_fit(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """`load_state_dict` finds the same faults, but only after it has overwritten the weights that fit."""
    shared = [key for key in ours if key in theirs and not key.endswith(_SUFFIX)]
    faults = {
        "missing": [key for key in ours if key not in theirs and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in theirs if key not in ours],
        "of another shape": [key for key in shared if ours[key].shape != theirs[key].shape],
    }
    if found := [f"{len(keys)} {fault} (first: {keys[0]!r})" for fault, keys in faults.items() if keys]:
        raise ValueError(f"The checkpoint does not fit. Keys: {', '.join(found)}. Build the model that was saved.")
