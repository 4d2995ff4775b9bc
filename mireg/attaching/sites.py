"""Turn the names and patterns that a user gives into sites with a width and a feature axis."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.modes import dry_run
from .._utils.nested import tensors
from ..rates.internals import items_of
from . import lora
from .heads import CONVOLUTIONS, find_heads, own_modules

Names = str | Sequence[str] | None

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


@dataclass
class Site:
    """The input or the output of a module."""

    name: str
    side: str  # "before" or "after"
    head: bool = False
    #: The module that the user named, if that is a container around this one.
    named: str | None = field(default=None, compare=False)
    #: The width, if the model declares it.
    width: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.side} {self.name!r}"


def find_sites(model: nn.Module, before: Names, after: Names) -> list[Site]:
    heads = find_heads(model)
    if before is None and after is None:
        if not heads:
            raise ValueError(
                f"Found no classification head in this {type(model).__name__}. Name a site with `before=` or "
                f"`after=`. Its top-level modules are: {', '.join(name for name, _ in model.named_children())}."
            )
        return [Site(name, "before", head=True) for name in heads]
    modules = own_modules(model)
    sites = []
    for side, patterns in ("before", before), ("after", after):
        for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
            for name in _expand(pattern, modules):
                site = site_at(model, name, side)
                site.head = side == "before" and site.name in heads
                sites.append(site)
    if not sites:
        raise ValueError("The list of sites is empty. Name at least one module, or leave it out to use the head.")
    return sites


def _expand(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    if not isinstance(pattern, str):
        raise TypeError(f"A site is a name from `model.named_modules()`, got {type(pattern).__name__}.")
    parts = pattern.split(".")  # Matched part by part, so that `*` never crosses a dot.
    names = [name for name in modules if name.count(".") == len(parts) - 1 and bool(name) == bool(pattern)]
    if names := [name for name in names if all(map(fnmatchcase, name.split("."), parts))]:
        return names
    near = difflib.get_close_matches(pattern, modules, n=3, cutoff=0.4)
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "See `model.named_modules()`."
    raise ValueError(f"No module matches {pattern!r}. {hint}")


def site_at(model: nn.Module, named: str, side: str) -> Site:
    """Refuse a module that is never called, and step into a plain `nn.Sequential`, which checkpointing may unroll."""
    name = named
    module = model.get_submodule(name)
    if lora.is_saved_whole(module):
        name = join(name, lora.active_copy(module))
        module = model.get_submodule(name)
    if type(module).forward is nn.Module.forward:
        raise ValueError(f"{name!r} is a container that is never called. Name its items, as in '{name}.*'.")
    if name and isinstance(model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
        raise ValueError(f"nn.MultiheadAttention never calls {name!r}. Attach after the attention module instead.")
    uses = Counter(each for _, each in model.named_modules(remove_duplicate=False))
    while isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward and len(module):
        key, child = list(items_of(module).items())[0 if side == "before" else -1]
        if uses[child] > 1:
            break
        name = join(name, key)
        module = child
    return Site(name, side, named=named)


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


def find_host(module: nn.Module, side: str) -> str:
    """Where, from `module`, to keep its bottleneck: not in a container, which would run it as one of its items."""
    hosts = [name for name, each in own_modules(module).items() if not isinstance(each, _CONTAINERS)]
    if not hosts:
        raise ValueError("An empty container cannot hold a bottleneck. Name a module beside it.")
    return "" if hosts[0] == "" else hosts[0 if side == "before" else -1]


def _declared(module: nn.Module, side: str) -> list[tuple[int, int]]:
    """The (width, axis) that each layer in `module` declares on `side`, nearest to that side first."""
    found = []
    for each in own_modules(module).values():
        if isinstance(each, CONVOLUTIONS):
            found.append((each.in_channels if side == "before" else each.out_channels, 1))
        elif isinstance(each, nn.Linear):
            found.append((each.in_features if side == "before" else each.out_features, -1))
        elif isinstance(each, (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)):
            found.append((each.num_features, 1))
        elif type(each) is nn.LayerNorm or type(each) is nn.RMSNorm:
            found.append((each.normalized_shape[-1], -1))
        elif isinstance(each, nn.Embedding) and side == "after":
            found.append((each.embedding_dim, -1))
    return found if side == "before" else found[::-1]


def geometry(model: nn.Module, site: Site, seen: Tensor | None, options: Mapping[str, Any]) -> tuple[int, int]:
    """The width and the feature axis at a site: from the user, from an example, or from the layers there."""
    declared = _declared(model.get_submodule(site.name), site.side)
    if not declared and site.named is not None:
        declared = _declared(model.get_submodule(site.named), site.side)
    if site.width is not None:
        declared = [(site.width, declared[0][1] if declared else 1)]
    if seen is not None:
        dim = options.get("dim") or _axis(seen.shape, declared)
        return options.get("in_features", seen.shape[dim]), dim
    if "in_features" in options:
        return options["in_features"], options.get("dim", declared[0][1] if declared else -1)
    if declared and (site.head or "dim" in options or len({dim for _, dim in declared}) == 1):
        return declared[0][0], options.get("dim", declared[0][1])
    raise ValueError(
        f"Cannot tell the width and the feature axis {site}. Pass `example_input=`, or `in_features=` and `dim=`."
    )


def _axis(shape: torch.Size, declared: list[tuple[int, int]]) -> int:
    if len(shape) == 2:
        return -1
    for width, dim in declared:
        for axis in dim, -dim:
            if shape[axis] == width:
                return axis
    channels_last = len(shape) == 3 or (shape[1] == shape[2] != shape[-1])
    return -1 if channels_last else 1


def tensors_at(model: nn.Module, sites: list[Site], example: Any, required: int = 1) -> list[Tensor | None]:
    """Run `example` through the model, and return the tensor at each site. The first `required` must have one."""
    seen: dict[int, Tensor] = {}

    def keep(at: int, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        if (tensor := next(tensors(output or (args, kwargs)), None)) is not None:
            seen[at] = tensor

    with ExitStack() as stack:
        for at, site in enumerate(sites):
            module = model.get_submodule(site.name)
            register = module.register_forward_pre_hook if site.side == "before" else module.register_forward_hook
            stack.enter_context(register(partial(keep, at), with_kwargs=True))
        dry_run(model, example)
        if len(seen) < len(sites):
            dry_run(model, example, training=True)  # Auxiliary heads run only in training.
    if missing := [str(site) for at, site in enumerate(sites[:required]) if at not in seen]:
        raise ValueError(f"No tensor passed {' or '.join(missing)} on the example input. Name a module that runs.")
    return [seen.get(at) for at in range(len(sites))]
