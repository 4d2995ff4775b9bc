"""Find a model's stages, by rules that hold across model libraries."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.modes import dry_run
from .heads import CONVOLUTIONS, own_modules
from .sites import Site, site_at

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_LISTS = nn.Sequential, nn.ModuleList
# The maps before this stride are the largest, and noise on a pretrained stem does lasting damage.
_LEAST_STRIDE = 4
_TRIED_SIZES = {1: (256,), 2: (64, 64), 3: (32, 32, 32)}
_TORCHVISION_SIZES = {"Inception3": 299}


def find_stages(model: nn.Module) -> list[Site]:
    """The sites between the stages of a model, by the first rule that finds any."""
    modules = own_modules(model)
    for rule in _timm_stages, _transformer_blocks, _residual_stages:
        # A ModuleDict or a ModuleList is never called.
        if stages := {
            name: width for name, width in rule(modules).items() if type(modules[name]).forward is not nn.Module.forward
        }:
            sites = [site_at(model, name, "after") for name in stages]
            for site, width in zip(sites, stages.values(), strict=True):
                site.width = width
            return sites
    # An MLP or a plain CNN. Its activations may be functions, so the sites are the layers' inputs.
    layers = [name for name, module in modules.items() if isinstance(module, (nn.Linear, *CONVOLUTIONS))]
    # nn.MultiheadAttention reads the weights of its projection, and never calls it.
    layers = [name for name in layers if not isinstance(modules.get(name.rpartition(".")[0]), nn.MultiheadAttention)]
    if layers and isinstance(modules[layers[0]], CONVOLUTIONS):
        del layers[0]  # Noise on raw pixels gains nothing, and costs more than all the other sites together.
    return [Site(name, "before") for name in layers]


def known_example(model: Any) -> Tensor | None:
    """An input for a convolutional model, whose stages do not all declare their width and feature axis."""
    stem = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    if hasattr(model, "pretrained_cfg"):
        channels, *size = model.pretrained_cfg.get("input_size", (3, 224, 224))
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    elif type(model).__module__.rpartition(".")[0] == "torchvision.models" and stem is not None:
        channels = stem.in_channels
        size = [getattr(model, "image_size", _TORCHVISION_SIZES.get(type(model).__name__, 224))] * 2
    else:
        return _tried_example(model)
    channels = getattr(model, "in_chans", channels if stem is None else stem.in_channels)
    weight = next(model.parameters())
    return torch.zeros(1, channels, *size, dtype=weight.dtype, device=weight.device)


def _tried_example(model: nn.Module) -> Tensor | None:
    """A blank signal, image or volume for the first convolution, if the model runs on one."""
    first = next((each for each in model.modules() if isinstance(each, (nn.Linear, nn.Embedding, *CONVOLUTIONS))), None)
    if not isinstance(first, CONVOLUTIONS) or any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    example = first.weight.new_zeros(2, first.in_channels, *_TRIED_SIZES[len(first.kernel_size)])
    try:
        dry_run(model, example)
        dry_run(model, example, training=True)
    except (RuntimeError, ValueError, TypeError, AssertionError, IndexError):
        return None
    return example


def _timm_stages(modules: dict[str, nn.Module]) -> dict[str, int | None]:
    stages: dict[str, int | None] = {}
    for owner, module in modules.items():
        if isinstance(features := vars(module).get("feature_info"), list):
            later = [each for each in features if each["reduction"] >= _LEAST_STRIDE] or features
            names = {".".join(filter(None, [owner, each["module"]])): each["num_chs"] for each in later}
            stages.update({name: width for name, width in names.items() if name in modules and name != owner})
    return stages


def _transformer_blocks(modules: dict[str, nn.Module]) -> dict[str, int | None]:
    """The innermost lists' items that hold an attention module and a norm."""
    blocks = [
        f"{name}.{key}".lstrip(".")
        for name, module in modules.items()
        if isinstance(module, _LISTS)
        for key, item in module.named_children()
        if _holds(item, _ATTENTION) and _holds(item, re.compile("norm", re.IGNORECASE))
    ]
    innermost = [name for name in blocks if not any(other.startswith(f"{name}.") for other in blocks)]
    return {name: _norm_width(modules[name]) for name in innermost}


def _residual_stages(modules: dict[str, nn.Module]) -> dict[str, int | None]:
    """Lists of convolutional blocks, such as a ResNet's `layer1`. If there is only one list, its blocks."""

    def is_block(module: nn.Module) -> bool:
        convolutions = sum(isinstance(each, CONVOLUTIONS) for each in module.modules())
        linear_layers = sum(isinstance(each, nn.Linear) for each in module.modules())
        return convolutions > 0 and convolutions + linear_layers > 1 and type(module) is not nn.Sequential

    lists = [name for name, module in modules.items() if isinstance(module, _LISTS) and any(map(is_block, module))]
    lists = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    if len(lists) > 1 and all(isinstance(modules[name], nn.Sequential) for name in lists):
        return dict.fromkeys(lists)
    return dict.fromkeys(
        f"{name}.{key}".lstrip(".") for name in lists for key, item in modules[name].named_children() if is_block(item)
    )


def _holds(module: nn.Module, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(type(each).__name__) for each in module.modules() if each is not module)


def _norm_width(block: nn.Module) -> int | None:
    norms = [each for each in block.modules() if "norm" in type(each).__name__.lower()]
    weight = getattr(norms[-1], "weight", None)
    return None if weight is None else len(weight)
