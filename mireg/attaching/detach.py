"""Take bottlenecks out of a model, only where that provably keeps its function."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.modes import dry_run
from .._utils.precision import in_float64
from ..layers import GaussianBottleneck, StochasticBottleneck
from ..rates.internals import hooks_of
from ..rates.tracker import Tracker
from . import lora
from .heads import CONVOLUTIONS, TRANSPOSED
from .placing import MAP, Hook, hooks_at, remove
from .tracking import Model, require_bottlenecks, untrack

_TRIAL_SCALES = 1e-3, 1.0, 1e3


def detach(model: Model) -> Model:
    """Remove every attached bottleneck, and return the stock architecture with the same eval function.

    A Gaussian layer with `latent_features` is folded into the linear layer that follows it. A layer whose function
    cannot be kept raises, and leaves the model as it was.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3), latent_features=2).eval()
        >>> x = torch.randn(5, 4)
        >>> torch.allclose(model(x), mireg.detach(model)(x), atol=1e-6)
        True
    """
    layers = require_bottlenecks(model)
    if any(lora.stock_name(name) != name for name in layers):
        raise ValueError("This model is still wrapped by PEFT. Call `merge_and_unload()` first.")
    sites = [(module, side, hook) for module in model.modules() for side, hook in hooks_at(module).items()]
    attached = [hook.layer(module) for module, _, hook in sites]
    if by_hand := [name for name, layer in layers.items() if layer not in attached]:
        raise ValueError(f"{by_hand} did not come from `attach`. Replace a layer that you placed by hand yourself.")
    with torch.no_grad():
        folds = [_weights_without(model, *site) for site in sites]
        for (module, side, _), weights in zip(sites, folds, strict=True):
            remove(module, side)
            for name, value in weights.items():
                getattr(module, name).copy_(value)
    untrack(model)
    return model


def _weights_without(model: nn.Module, module: Any, side: str, hook: Hook) -> dict[str, Tensor]:
    """The weights that give `module` the same eval function without its bottleneck."""
    layer = hook.layer(module)
    if not hook.mapped and _is_identity(layer):
        return {}
    if (obstacle := _obstacle_to_folding(model, module, side, hook)) is not None:
        raise ValueError(
            f"The model's function depends on {layer.name!r}, and no stock layer can absorb it: {obstacle}. "
            "Export the attached model instead: `torch.export.export(model.eval(), inputs)` or `torch.onnx.export`."
        )
    from_code = in_float64(module.weight).movedim(1, -1) @ in_float64(hook.layer(module, MAP).weight)
    folded = {"weight": (from_code @ in_float64(layer.encoder.weight)).movedim(-1, 1)}
    if layer.encoder.bias is not None:
        at_each_tap = from_code @ in_float64(layer.encoder.bias)
        folded["bias"] = in_float64(module.bias) + at_each_tap.reshape(len(from_code), -1).sum(1)
    return folded


def _obstacle_to_folding(model: nn.Module, module: Any, side: str, hook: Hook) -> str | None:
    """Folding is exact if three stock linear maps follow each other, and nothing else sees the last one's weights."""
    layer = hook.layer(module)
    if type(layer) is not GaussianBottleneck or not hook.mapped:
        return "it is not a linear map"
    if side != "before" or type(module) not in (nn.Linear, *CONVOLUTIONS) or isinstance(module, TRANSPOSED):
        return "it is not in front of a stock linear layer or convolution"
    is_convolution = isinstance(module, CONVOLUTIONS)
    if is_convolution and (module.groups != 1 or any(module.padding)):
        return "its convolution is padded or grouped"
    if layer.dim != (1 if is_convolution else -1):
        return "it works on another axis than its site"
    if module.bias is None and layer.encoder.bias is not None:
        return "its site has no bias"
    inner = layer.encoder, hook.layer(module, MAP)
    if any(type(each) is not nn.Linear for each in inner) or not all(map(_is_unmodified, (module, layer, *inner))):
        return "a hook, a parametrization or a replaced `forward` takes part"
    if _is_shared(model, module):
        return "its site's weights are tied to others"
    return None


def has_weights_of_its_own(model: nn.Module, module: nn.Module) -> bool:
    """Whether they can be overwritten, and nothing else would notice."""
    return all(_is_plain(getattr(module, name)) for name in ("weight", "bias")) and not _is_shared(model, module)


def _is_unmodified(module: nn.Module) -> bool:
    own_hooks = all(isinstance(getattr(hook, "__self__", None), (Hook, Tracker)) for hook in hooks_of(module))
    plain_weights = all(_is_plain(getattr(module, name, None)) for name in ("weight", "bias"))
    return own_hooks and plain_weights and "forward" not in vars(module)


def _is_plain(weight: Tensor | None) -> bool:
    """Quantized and sharded weights are made of other tensors, and could not take the folded values as they are."""
    return weight is None or (isinstance(weight, nn.Parameter) and not hasattr(weight, "__tensor_flatten__"))


def _is_shared(model: nn.Module, module: nn.Module) -> bool:
    def memory(tensor: Tensor) -> int:
        return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else id(tensor)

    uses = Counter(
        memory(tensor)
        for owner in model.modules()
        for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False), *vars(owner).values())
        if isinstance(tensor, Tensor)
    )
    return any(uses[memory(weight)] > 1 for weight in module.parameters(recurse=False))


def _is_identity(layer: StochasticBottleneck) -> bool:
    """Whether the layer, with any hooks on it, passes its input through in eval mode."""
    like = next((weight for weight in layer.parameters() if weight.is_floating_point()), torch.empty(0))
    if like.is_meta:
        return type(layer).posterior.__qualname__.startswith(("GaussianBottleneck.", "LogNormalBottleneck."))
    generator = torch.Generator("cpu").manual_seed(0)
    rows = torch.cat(
        [scale * torch.randn(8, layer.in_features, generator=generator, device="cpu") for scale in _TRIAL_SCALES]
    )
    shape = [len(rows), *[1] * abs(layer.dim)]
    shape[layer.dim] = layer.in_features
    x = rows.view(shape).to(like.dtype).to(like.device)
    return torch.equal(dry_run(layer, x.clone()), x)
