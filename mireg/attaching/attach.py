"""Add bottlenecks to a model."""

import inspect
import json
from typing import Any

from torch import nn

from .._utils import checks
from .._utils.modes import dry_run
from ..rates.internals import is_compiled
from . import lora
from .placing import Kind, class_of, placing
from .sites import Names, Site, find_sites, geometry, tensors_at
from .stages import find_stages, known_example
from .tracking import Model, track

# Noise leaves a layer slowly, and inside a pretrained backbone the head's level costs accuracy in a short run.
_INNER_NOISE = 0.1


def attach(
    model: Model,
    kind: Kind = "gaussian",
    *,
    before: Names = None,
    after: Names = None,
    deep: bool = False,
    latent_features: int | None = None,
    example_input: Any = None,
    **layer_options: Any,
) -> Model:
    """Add a bottleneck in front of every classification head, or at the sites that you name.

    Attach before you build the optimizer, the penalty, an EMA copy, DDP or a compiled model.
    If attaching fails, the model is as it was.

    Args:
        model: It is changed in place, and returned.
        kind: "gaussian", "lognormal", "rbm", or your own subclass of `StochasticBottleneck`.
        before: Modules whose input goes through a bottleneck: a name, a pattern such as "blocks.*", or a list.
        after: Modules whose output does.
        deep: Add one at the heads, and also after each of the model's stages: timm's feature stages, transformer
            blocks, or the layers of an MLP or a CNN.
        latent_features: The width of a learned code, which a linear map takes back to the width of the site.
            This changes the model's function, and so does "rbm".
        example_input: A tensor, a tuple of arguments or a dict of keywords. It settles each width and axis,
            and proves that each layer runs.
        **layer_options: Keywords for the layer, such as `prior`, `dim` or `in_features`. Away from the heads,
            `initial_noise` defaults to 0.1.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        >>> list(mireg.bottlenecks(mireg.attach(model, deep=True)))
        ['0.bottleneck', '2.bottleneck']
    """
    checks.module(model)
    if any(map(is_compiled, model.modules())):
        raise ValueError("This model is compiled, and compiled code would skip a new layer. Attach, then compile.")
    if latent_features is not None:
        layer_options["latent_features"] = latent_features
    _check_options(kind, layer_options)
    sites = find_sites(model, before, after)
    required = len(sites)
    if deep:
        sites = _with_stages(model, sites)
        example_input = known_example(model) if example_input is None else example_input
    seen = [None] * len(sites) if example_input is None else tensors_at(model, sites, example_input, required)
    added = []
    with placing(model) as place:
        for site, tensor in zip(sites, seen, strict=True):
            if tensor is None and example_input is not None:
                continue  # A stage that never runs.
            width, dim = geometry(model, site, tensor, layer_options)
            options = {**layer_options, "in_features": width, "dim": dim}
            if kind == "gaussian" and latent_features and getattr(model.get_submodule(site.name), "bias", True) is None:
                options.setdefault("bias", False)  # So that `detach` can fold it into a layer without one.
            if kind in ("gaussian", "lognormal") and not site.head:
                options.setdefault("initial_noise", _INNER_NOISE)
            added += place(site, kind, options)
        if example_input is not None:
            dry_run(model, example_input)
    for name in added:
        lora.save_with_the_adapter(model, name)
    return track(model)


def _with_stages(model: nn.Module, sites: list[Site]) -> list[Site]:
    """The given sites, the heads and the stages, each once."""
    unique: dict[tuple[str, str], Site] = {}
    for site in *sites, *find_sites(model, None, None), *find_stages(model):
        unique.setdefault((site.name, site.side), site)
    return list(unique.values())


def _check_options(kind: Kind, options: dict[str, Any]) -> None:
    parameters = inspect.signature(class_of(kind)).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options:
            checks.one_of("option", name, ("before", "after", "deep", "example_input", *parameters))
    try:
        json.dumps(options)
    except TypeError as error:
        raise TypeError(f"Layer options are saved with the weights, so use plain values: {error}.") from None
