"""Put bottlenecks into a model and take them out again, in place and without renaming a key."""

import inspect
import json
from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from . import checks
from .heads import CONVOLUTIONS
from .layers import BernoulliRBMBottleneck, GaussianBottleneck, LogNormalBottleneck, StochasticBottleneck
from .sites import Names, Site, dry_run, find_host, find_sites, geometry, join, probe
from .tracking import Model, bottlenecks, require_bottlenecks, track, untrack

KINDS: dict[str, type[StochasticBottleneck]] = {
    "gaussian": GaussianBottleneck,
    "lognormal": LogNormalBottleneck,
    "rbm": BernoulliRBMBottleneck,
}
_HOOKS = "_mireg_hooks"


def attach(
    model: Model,
    kind: str | type[StochasticBottleneck] = "gaussian",
    *,
    before: Names = None,
    after: Names = None,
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
        latent_features: The width of a learned code, which a linear map takes back to the width of the site.
            This changes the model's function, and so does "rbm".
        example_input: A tensor, a tuple of arguments or a dict of keywords. It settles each width and axis,
            and proves that each layer runs.
        **layer_options: Keywords for the layer, such as `prior`, `dim` or `in_features`.
    """
    checks.module(model)
    if any("_orig_mod" in each._modules or each._compiled_call_impl is not None for each in model.modules()):
        raise ValueError("This model is compiled, and compiled code would skip a new layer. Attach, then compile.")
    if latent_features is not None:
        layer_options["latent_features"] = latent_features
    _check_options(kind, layer_options)
    sites = find_sites(model, before, after)
    seen = [None] * len(sites) if example_input is None else probe(model, sites, example_input)
    placed: list[Site] = []
    try:
        for site, tensor in zip(sites, seen, strict=True):
            module = model.get_submodule(site.name)
            width, dim = geometry(module, site, tensor, layer_options)
            options = {**layer_options, "in_features": width, "dim": dim}
            if kind == "gaussian" and latent_features and getattr(module, "bias", True) is None:
                options.setdefault("bias", False)  # So that `detach` can fold it into a layer without one.
            place(model, site, kind, options)
            placed.append(site)
        if example_input is not None:
            dry_run(model, example_input)
    except BaseException:
        for site in placed:
            remove(model.get_submodule(site.name), site.side)
        raise
    return track(model)


def detach(model: Model) -> Model:
    """Remove every attached bottleneck, and return the stock architecture with the same eval function.

    A Gaussian layer with `latent_features` is folded into the linear layer that follows it. A layer whose function
    cannot be kept raises, and leaves the model as it was.
    """
    require_bottlenecks(model)
    hooks = [(module, side) for module in model.modules() for side in vars(module).get(_HOOKS, ())]
    attached = [vars(module)[_HOOKS][side].layer(module) for module, side in hooks]
    if by_hand := [name for name, layer in bottlenecks(model).items() if layer not in attached]:
        raise ValueError(f"{by_hand} did not come from `attach`. Replace a layer that you placed by hand yourself.")
    folds = [_folded(module, side) for module, side in hooks]
    for (module, side), weights in zip(hooks, folds, strict=True):
        remove(module, side)
        module.load_state_dict(weights, strict=False)
    untrack(model)
    return model


def _class_of(kind: str | type[StochasticBottleneck]) -> type[StochasticBottleneck]:
    if isinstance(kind, type) and issubclass(kind, StochasticBottleneck):
        return kind
    checks.one_of("kind", kind, KINDS)
    return KINDS[kind]


def _check_options(kind: str | type[StochasticBottleneck], options: dict[str, Any]) -> None:
    parameters = inspect.signature(_class_of(kind)).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in options:
            checks.one_of("option", name, ("before", "after", "example_input", *parameters))
    try:
        json.dumps(options)
    except TypeError as error:
        raise TypeError(f"Layer options are saved with the weights, so use plain values: {error}.") from None


def place(model: nn.Module, site: Site, kind: str | type[StochasticBottleneck], options: dict[str, Any]) -> None:
    """Build one layer and hook it up. Nothing is changed before the last step that can fail."""
    module = model.get_submodule(site.name)
    if site.side in vars(module).get(_HOOKS, ()):
        raise ValueError(f"There is already a bottleneck {site}. Call `mireg.detach(model)` to replace it.")
    host_name = find_host(module, site.side)
    host = module.get_submodule(host_name)
    key = "bottleneck" if site.side == "before" else "bottleneck_after"
    while hasattr(host, key):
        key += "_"
    layer_class = _class_of(kind)
    layer = layer_class(**options)
    # Defaults are saved too, so that a checkpoint does not depend on those of the release that opens it.
    defaults = {name: each.default for name, each in inspect.signature(layer_class).parameters.items()}
    plain = {name: value for name, value in defaults.items() if isinstance(value, (str, int, float))}
    parts: dict[str, nn.Module] = {key: layer}
    if layer.latent_features is not None:
        parts[f"{key}_map"] = nn.Linear(layer.out_features, layer.in_features, bias=False)
    like = _nearest_weight(model, site.name)
    for part in parts.values():
        part.train(module.training).to(like.device, like.dtype)
    hook = _Hook(join(host_name, key), layer.latent_features is not None, module)
    layer.at_head = site.head
    layer.attachment = {
        "kind": kind if isinstance(kind, str) else kind.__qualname__,
        "options": json.loads(json.dumps({**plain, **options})),
        "site": vars(site),
        "path": join(site.name, hook.path),
    }
    for name, part in parts.items():
        host.add_module(name, part)
    if site.side == "before":
        hook.handle = module.register_forward_pre_hook(hook.before, with_kwargs=True)
    else:
        hook.handle = module.register_forward_hook(hook.after, prepend=True)
    vars(module).setdefault(_HOOKS, {})[site.side] = hook


def _nearest_weight(model: nn.Module, name: str) -> Tensor:
    """A tensor with the device and dtype of a site, which may have no weights of its own."""
    while True:
        for weight in model.get_submodule(name).parameters():
            if weight.is_floating_point():
                return weight
        if not name:
            return torch.empty(0)
        name = name.rpartition(".")[0]


class _Hook:
    """Runs a layer at a site. It finds the layer by name, so a copy of the model never calls the original's."""

    handle: torch.utils.hooks.RemovableHandle

    def __init__(self, path: str, mapped: bool, module: nn.Module) -> None:
        self.path, self.mapped = path, mapped
        self.keyword = next(iter(inspect.signature(module.forward).parameters), "")

    def layer(self, module: nn.Module, suffix: str = "") -> Any:
        for name in f"{self.path}{suffix}".split("."):
            module = getattr(module, name)
        return module

    def run(self, module: nn.Module, x: Any) -> Any:
        if isinstance(x, (tuple, list)):  # Blocks often return their hidden state first, and extras after it.
            items = [self.run(module, x[0]), *x[1:]]
            return x._make(items) if hasattr(x, "_make") else type(x)(items)
        if isinstance(x, Mapping):
            changed: Any = copy(x)
            first = next(iter(x))
            changed[first] = self.run(module, x[first])
            return changed
        layer = self.layer(module)
        if not self.mapped:
            return layer(x)
        code = self.layer(module, "_map")(layer(x).movedim(layer.dim, -1))
        return code.movedim(-1, layer.dim).contiguous()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return self.run(module, args), kwargs
        return args, {**kwargs, self.keyword: self.run(module, kwargs[self.keyword])}

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self.run(module, output)


def remove(module: nn.Module, side: str) -> None:
    hook = vars(module)[_HOOKS].pop(side)
    if not vars(module)[_HOOKS]:
        del vars(module)[_HOOKS]
    hook.handle.remove()
    host, _, key = hook.path.rpartition(".")
    for name in [key, f"{key}_map"] if hook.mapped else [key]:
        delattr(module.get_submodule(host), name)


@torch.no_grad()
def _folded(module: nn.Module, side: str) -> dict[str, Tensor]:
    """The weights that give `module` the same eval function without its bottleneck."""
    hook = vars(module)[_HOOKS][side]
    layer = hook.layer(module)
    if not hook.mapped and _is_identity(layer):
        return {}
    pointwise = isinstance(module, CONVOLUTIONS) and module.groups == 1 and not any(module.padding)
    if (
        type(layer) is GaussianBottleneck
        and side == "before"
        and isinstance(module, (nn.Linear, *CONVOLUTIONS))
        and (isinstance(module, nn.Linear) or pointwise)
        and (module.bias is not None or layer.encoder.bias is None)
    ):
        weight = module.weight.double().movedim(1, -1) @ hook.layer(module, "_map").weight.double()
        folded = {"weight": (weight @ layer.encoder.weight.double()).movedim(-1, 1)}
        if module.bias is not None and layer.encoder.bias is not None:
            folded["bias"] = module.bias + (weight @ layer.encoder.bias.double()).reshape(len(weight), -1).sum(1)
        return folded
    raise ValueError(
        f"The model's function depends on {layer.name!r}, and no stock layer can absorb it. "
        "Export the attached model instead: `torch.export.export(model.eval(), inputs)` or `torch.onnx.export`."
    )


def _is_identity(layer: StochasticBottleneck) -> bool:
    """Whether the layer passes its input through in eval mode. A user's own layer is put to the test."""
    if type(layer) in KINDS.values():
        return not isinstance(layer, BernoulliRBMBottleneck)
    like = _nearest_weight(layer, "")
    x = torch.randn(4, layer.in_features, generator=torch.Generator().manual_seed(0)).to(like)
    x = x.view(4, -1, *[1] * (-layer.dim - 1)) if layer.dim < 0 else x.view(4, *[1] * (layer.dim - 1), -1)
    return torch.equal(layer.posterior(x).mean.to(x), layer.features(x))
