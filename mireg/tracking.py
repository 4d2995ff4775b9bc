"""List a model's bottlenecks, and make its outputs carry their rate."""

from collections.abc import Collection
from typing import TypeVar

from torch import nn

from . import checks
from .layers import StochasticBottleneck
from .record import Tracker

Model = TypeVar("Model", bound=nn.Module)

_TRACKER = "_mireg_tracker"


def bottlenecks(model: nn.Module) -> dict[str, StochasticBottleneck]:
    """The bottlenecks in `model`, by their module names."""
    return {name: module for name, module in model.named_modules() if isinstance(module, StochasticBottleneck)}


def require_bottlenecks(model: nn.Module) -> dict[str, StochasticBottleneck]:
    checks.module(model)
    if layers := bottlenecks(model):
        return layers
    raise ValueError(f"This {type(model).__name__} has no bottleneck. Call `mireg.attach(model)` first.")


def track(model: Model) -> Model:
    """Make the outputs of `model` carry the rate of every bottleneck in it.

    `attach` and `InformationPenalty` do this. Call it yourself only to measure layers that you placed by hand,
    in a model that has no penalty.
    """
    layers = require_bottlenecks(model)
    # `vars`, because compiled and PEFT wrappers pass attributes through to the model inside.
    if _TRACKER not in vars(model):
        vars(model)[_TRACKER] = Tracker(model)
    inside = {tracker_of(module): module for module in model.modules() if _TRACKER in vars(module)}
    # A new layer also reports to the trackers of enclosing modules, which only its neighbours know.
    outside = dict.fromkeys(each for layer in layers.values() for each in layer.trackers if each not in inside)
    for tracker, module in inside.items():
        tracker.layers = list((layers if module is model else bottlenecks(module)).values())
    for tracker in outside:
        tracker.layers = list(dict.fromkeys([*tracker.layers, *layers.values()]))
    for name, layer in layers.items():
        layer.name = name or layer.name
        layer.trackers = [tracker for tracker in (*inside, *outside) if layer in tracker.layers]
    return model


def tracker_of(model: nn.Module) -> Tracker:
    return vars(model)[_TRACKER]


def untrack(model: nn.Module) -> None:
    """Remove the trackers that have no bottleneck left to track."""
    for module in model.modules():
        if _TRACKER in vars(module) and not bottlenecks(module):
            for handle in vars(module).pop(_TRACKER).handles:
                handle.remove()


def match_name(query: str, names: Collection[str]) -> str:
    """The one layer name that is `query` or has it as a dotted part, so that "fc" finds "net.fc.bottleneck"."""
    matches = [query] if query in names else [name for name in names if f".{query}." in f".{name}."]
    if len(matches) != 1:
        problem = "Several bottlenecks match" if matches else "No bottleneck matches"
        raise ValueError(f"{problem} {query!r}. Use one of: {', '.join(map(repr, matches or names))}.")
    return matches[0]
