"""Rebuild the bottlenecks that a checkpoint describes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import StochasticBottleneck
from ..layers.description import KEY, check_alike, decode
from .placing import KINDS, Kind, build_parts, placing
from .sites import Site
from .tracking import Model, bottlenecks, track

_SUFFIX = f".{KEY}"


def load(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Attach the bottlenecks that `state_dict` was saved with, and load it strictly.

    Args:
        model: The stock architecture. It is changed in place, and returned.
        state_dict: From `model.state_dict()` of an attached model.

    Examples:
        >>> saved = mireg.attach(nn.Linear(4, 3), "rbm").state_dict()
        >>> type(mireg.load(nn.Linear(4, 3), saved).bottleneck).__name__
        'BernoulliRBMBottleneck'
    """
    with placing(model) as place:
        restore(model, state_dict, place)
        _check_fit(model.state_dict(), state_dict)
        for name, layer in bottlenecks(model).items():
            check_alike(name, state_dict[(name + _SUFFIX).lstrip(".")], layer.attachment)
    model.load_state_dict(state_dict)
    return track(model) if bottlenecks(model) else model


def descriptions(state_dict: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """How each attached layer was made, by its name in the checkpoint."""
    names = [key.removesuffix(_SUFFIX) for key in state_dict if key.endswith(_SUFFIX)]
    names = [name for name in names if name.rpartition(".")[2].startswith("bottleneck")]
    return {name: found for name in names if (found := decode(state_dict[name + _SUFFIX]))}


def restore(model: nn.Module, state_dict: Mapping[str, Any], place: Callable[..., list[str]]) -> dict[str, str]:
    """Place each described layer that the model lacks. Return where the checkpoint's modules went, by their names."""
    modules = dict(model.named_modules())
    placed = {}
    for name, description in descriptions(state_dict).items():
        # A module that the model lists twice is in the checkpoint twice.
        if name not in dict(model.named_modules(remove_duplicate=False)):
            kind = _kind(description["kind"])
            suffixes = _check_description(name, kind, description["options"], state_dict)
            paths = place(_site(name, description, modules), kind, description["options"])
            placed.update({name + suffix: path for suffix, path in zip(suffixes, paths, strict=True)})
    return placed


def _site(name: str, description: dict[str, Any], modules: dict[str, nn.Module]) -> Site:
    site = Site(**description["site"])
    # The model that was attached may be part of the one that was saved, and transformers renames modules as it saves.
    depth = len(description["path"].removeprefix(site.name).lstrip(".").split("."))
    from_the_key = ".".join(name.split(".")[:-depth])
    if from_the_key in modules:
        site.name = from_the_key
    if site.name not in modules:
        raise ValueError(f"The checkpoint has a bottleneck {site}, and this model has no such module.")
    return site


def _kind(name: str) -> Kind:
    if name in KINDS:
        return name
    # A checkpoint never causes an import: it can only name a class that the program has defined.
    classes = [StochasticBottleneck]
    for known in classes:
        classes += known.__subclasses__()
    if matches := [known for known in classes if known.__qualname__ == name]:
        return matches[-1]
    raise ValueError(f"The checkpoint uses the layer class {name}. Import it before loading.")


def _check_description(name: str, kind: Kind, options: dict[str, Any], state_dict: Mapping[str, Any]) -> list[str]:
    """Allocate nothing for a layer unless the checkpoint really holds tensors of that size."""
    with torch.device("meta"):
        parts = build_parts(kind, options)
    for suffix, part in parts.items():
        for key, described in part.state_dict().items():
            saved = state_dict.get(f"{name}{suffix}.{key}")
            if key == KEY:
                continue
            if saved is None or saved.shape != described.shape or (saved.numel() > 1 and 0 in saved.stride()):
                raise ValueError(
                    f"The checkpoint describes {name!r} as {options}, and has no {key!r} of shape "
                    f"{tuple(described.shape)} for it. It is damaged or incomplete, so save it again."
                )
    return list(parts)


def _check_fit(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """`load_state_dict` finds the same faults, but only after it has overwritten the weights that fit."""
    shared = [key for key in ours if key in theirs and not key.endswith(KEY)]
    faults = {
        "missing": [key for key in ours if key not in theirs and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in theirs if key not in ours],
        "of another shape": [key for key in shared if ours[key].shape != theirs[key].shape],
    }
    if found := [f"{len(keys)} {fault} (first: {keys[0]!r})" for fault, keys in faults.items() if keys]:
        raise ValueError(f"The checkpoint does not fit. Keys: {', '.join(found)}. Build the model that was saved.")
