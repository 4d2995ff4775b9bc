"""List a model's bottlenecks, and make its outputs carry their rate."""

from typing import TypeVar

from torch import nn

from .._utils import checks
from ..layers import BernoulliRBMBottleneck, StochasticBottleneck
from ..rates.hosts import is_transformers_model
from ..rates.tracker import add_tracker, remove_tracker, tracker_of
from . import lora

Model = TypeVar("Model", bound=nn.Module)


def bottlenecks(model: nn.Module) -> dict[str, StochasticBottleneck]:
    """The bottlenecks in `model`, by their module names.

    Examples:
        >>> model = mireg.attach(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)))
        >>> list(mireg.bottlenecks(model))
        ['2.bottleneck']
    """
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, StochasticBottleneck) and not lora.is_spare_copy(name)
    }


def require_bottlenecks(model: nn.Module) -> dict[str, StochasticBottleneck]:
    checks.module(model)
    if layers := bottlenecks(model):
        return layers
    raise ValueError(f"This {type(model).__name__} has no bottleneck. Call `mireg.attach(model)` first.")


def track(model: Model) -> Model:
    """Make the outputs of `model` carry the rate of every bottleneck in it.

    `attach` and `InformationPenalty` do this. Call it yourself only to measure layers that you placed by hand,
    in a model that has no penalty.

    Examples:
        >>> model = mireg.track(nn.Sequential(mireg.GaussianBottleneck(4, 2), nn.Linear(2, 3)))
        >>> with torch.no_grad():
        ...     mireg.rate(model(torch.randn(5, 4))).shape
        torch.Size([5])
    """
    layers = require_bottlenecks(model)
    lora.check_not_bypassed(model, list(layers))
    for name, layer in layers.items():
        layer.name = name or layer.name
    add_tracker(model)
    for module in model.modules():
        # A transformers model knows its padding, also for a bottleneck that lies outside it.
        tracker = add_tracker(module) if is_transformers_model(module) else tracker_of(module)
        if tracker is not None:
            inside = (layers if module is model else bottlenecks(module)).values()
            tracker.layers = list(inside)
            tracker.irreplaceable = [layer for layer in inside if layer.attachment and _changes_the_function(layer)]
    return model


def untrack(model: nn.Module) -> None:
    """Remove the trackers of a model that has no bottleneck left."""
    for module in model.modules():
        remove_tracker(module)


def _changes_the_function(layer: StochasticBottleneck) -> bool:
    return layer.latent_features is not None or isinstance(layer, BernoulliRBMBottleneck)
