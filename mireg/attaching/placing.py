"""One bottleneck at one site: a child module, and the hook that runs it."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import nn

from .._utils import checks
from .._utils.nested import like_sequence
from ..layers import BernoulliRBMBottleneck, GaussianBottleneck, LogNormalBottleneck, StochasticBottleneck
from . import lora
from .sites import Site, find_host, join

Kind = str | type[StochasticBottleneck]

KINDS: dict[str, type[StochasticBottleneck]] = {
    "gaussian": GaussianBottleneck,
    "lognormal": LogNormalBottleneck,
    "rbm": BernoulliRBMBottleneck,
}
#: The map from a latent code back to the site's width is named after its layer, with this ending.
MAP = "_map"
_HOOKS = "_mireg_hooks"


class Hook:
    """Runs a layer at a site. It finds the layer by name, so a copy of the model never calls the original's."""

    handle: torch.utils.hooks.RemovableHandle

    def __init__(self, path: str, mapped: bool, module: nn.Module) -> None:
        self.path = path
        self.mapped = mapped
        self.encoders: list[nn.TransformerEncoder] = []  # Those around the site that no longer use nested tensors.
        self.keyword = next(iter(inspect.signature(module.forward).parameters), "")

    def layer(self, module: nn.Module, suffix: str = "") -> Any:
        for name in f"{self.path}{suffix}".split("."):
            if not hasattr(module, name):
                raise RuntimeError(
                    f"The bottleneck of this {type(module).__name__} was dropped when the module was quantized or "
                    "replaced. Call `mireg.detach(model)` before that step."
                )
            module = getattr(module, name)
        return module

    def run(self, module: nn.Module, x: Any) -> Any:
        if isinstance(x, (tuple, list)):  # Blocks often return their hidden state first, and extras after it.
            return like_sequence(x, [self.run(module, x[0]), *x[1:]])
        if isinstance(x, Mapping):
            changed: Any = copy(x)
            first = next(iter(x))
            changed[first] = self.run(module, x[first])
            return changed
        layer = self.layer(module)
        if (device := _execution_device(module)) is not None:
            x = x.to(device)
        if not self.mapped:
            return layer(x)
        restored = self.layer(module, MAP)(layer(x).movedim(layer.dim, -1))
        return restored.movedim(-1, layer.dim).contiguous()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        # Quantization copies this hook without its keywords, and `run` then says what is wrong.
        if args:
            return self.run(module, args), kwargs
        return args, {**kwargs, self.keyword: self.run(module, kwargs[self.keyword])}

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.run(module, output)


def hooks_at(module: nn.Module) -> dict[str, Hook]:
    """By side."""
    return vars(module).get(_HOOKS, {})


def check_hooks(model: nn.Module, layers: Mapping[str, StochasticBottleneck]) -> None:
    """Refuse a layer that a conversion has kept, without the hook that runs it."""
    hooked = {
        each
        for module in model.modules()
        for hook in hooks_at(module).values()
        for each in hook.layer(module).modules()
    }
    if idle := [name for name, layer in layers.items() if layer.attachment and layer not in hooked]:
        raise ValueError(
            f"{idle} would never run: the module at that site was replaced, as `convert_sync_batchnorm` does. "
            "Convert the model first, and attach afterwards."
        )


def class_of(kind: Kind) -> type[StochasticBottleneck]:
    if isinstance(kind, type) and issubclass(kind, StochasticBottleneck):
        return kind
    checks.one_of("kind", kind, KINDS)
    return KINDS[kind]


def build_parts(kind: Kind, options: Mapping[str, Any]) -> dict[str, nn.Module]:
    """A layer, and its map if it needs one, by the endings of their names."""
    layer = class_of(kind)(**options)
    if layer.latent_features is None:
        return {"": layer}
    return {"": layer, MAP: nn.Linear(layer.out_features, layer.in_features, bias=False)}


@contextmanager
def placing(model: nn.Module, *, keep: bool = True) -> Iterator[Callable[[Site, Kind, Mapping[str, Any]], list[str]]]:
    """Give a function that places a bottleneck. If the block fails, or without `keep`, all are removed again."""
    placed: list[Site] = []

    def place(site: Site, kind: Kind, options: Mapping[str, Any]) -> list[str]:
        names = _place(model, site, kind, options)
        placed.append(site)
        return names

    succeeded = False
    try:
        yield place
        succeeded = True
    finally:
        if not (succeeded and keep):
            for site in placed:
                remove(model.get_submodule(site.name), site.side)


@contextmanager
def beside_the_present_one(module: nn.Module, side: str) -> Iterator[None]:
    """Let a site that has a bottleneck take a second one, which is removed before the block ends."""
    present = hooks_at(module).pop(side, None)
    try:
        yield
    finally:
        if present is not None:
            vars(module).setdefault(_HOOKS, {})[side] = present


def remove(module: nn.Module, side: str) -> None:
    hook = hooks_at(module).pop(side)
    if not hooks_at(module):
        del vars(module)[_HOOKS]
    hook.handle.remove()
    for encoder in hook.encoders:
        encoder.use_nested_tensor = True
    host, _, key = hook.path.rpartition(".")
    for name in [key, key + MAP] if hook.mapped else [key]:
        delattr(module.get_submodule(host), name)


def _place(model: nn.Module, site: Site, kind: Kind, options: Mapping[str, Any]) -> list[str]:
    """Return the names of the new modules. Nothing is changed before the last step that can fail."""
    module = model.get_submodule(site.name)
    if site.side in hooks_at(module):
        raise ValueError(f"There is already a bottleneck {site}. Call `mireg.detach(model)` to replace it.")
    lora.check_site(model, site.name)
    host_name = find_host(module, site.side)
    host = module.get_submodule(host_name)
    key = "bottleneck" if site.side == "before" else "bottleneck_after"
    while hasattr(host, key):
        key += "_"
    parts = build_parts(kind, options)
    device, dtype = _device_and_dtype(model, site.name)
    hook = Hook(join(host_name, key), MAP in parts, module)
    _describe(parts[""], site, hook, kind, options)
    for part in parts.values():
        part.train(module.training).to(device, dtype)
    for suffix, part in parts.items():
        host.add_module(key + suffix, part)
    if site.side == "before":
        hook.handle = module.register_forward_pre_hook(hook.before, with_kwargs=True)
    else:
        hook.handle = module.register_forward_hook(hook.after, prepend=True)
    vars(module).setdefault(_HOOKS, {})[site.side] = hook
    for each in model.modules():
        # In evaluation it would drop the padding, and hand the layer rows of different lengths.
        if isinstance(each, nn.TransformerEncoder) and each.use_nested_tensor and module in each.layers.modules():
            each.use_nested_tensor = False
            hook.encoders.append(each)
    return [join(site.name, hook.path) + suffix for suffix in parts]


def _describe(layer: Any, site: Site, hook: Hook, kind: Kind, options: Mapping[str, Any]) -> None:
    # Defaults are saved too, so that a checkpoint does not depend on those of the release that opens it.
    parameters = inspect.signature(class_of(kind)).parameters
    defaults = {name: each.default for name, each in parameters.items() if isinstance(each.default, (str, int, float))}
    name = lora.stock_name(site.name)
    attachment = {
        "kind": kind if isinstance(kind, str) else kind.__qualname__,
        "options": json.loads(json.dumps({**defaults, **options})),
        "site": {"name": name, "side": site.side, "head": site.head},
        "path": join(name, hook.path),
    }
    layer.describe(attachment)


def _device_and_dtype(model: nn.Module, name: str) -> tuple[torch.device, torch.dtype]:
    """Those of the weights at a site, or of the nearest module around it that has any."""
    while True:
        module = model.get_submodule(name)
        for owner in module.modules():
            for weight in owner.parameters(recurse=False):
                if weight.is_floating_point():
                    device = _execution_device(owner)
                    return weight.device if device is None else torch.device(device), weight.dtype
        if not name:
            return torch.get_default_device(), torch.get_default_dtype()
        name = name.rpartition(".")[0]


def _execution_device(module: nn.Module) -> Any:
    """Where accelerate runs a module whose weights it has offloaded or placed. It moves the input after our hook."""
    return getattr(vars(module).get("_hf_hook"), "execution_device", None)
