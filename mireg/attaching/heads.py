"""Find the layers that produce class logits, by rules that hold across model libraries."""

import re
from contextlib import suppress
from typing import Any

from torch import nn

from ..layers import StochasticBottleneck
from . import lora

TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED
_HEAD_NAME = re.compile(r"head|classif|logit|score|aux", re.IGNORECASE)
# These sound like heads, but come before one: `pre_classifier`, `conv_head`, `multihead_attention`.
_FEEDER_NAME = re.compile(r"^(pre|conv)_|multi_?head|att(n|ention)|proj(ection)?_?head", re.IGNORECASE)


_AUXILIARY_NAME = re.compile(r"aux|supervision", re.IGNORECASE)
_OUTPUT_NAME = re.compile(r"head|classif|logit|final|last|pred|seg|(^|[._])out", re.IGNORECASE)


def find_heads(model: nn.Module) -> list[str]:
    """The names of all the class-output layers, or none if the model is headless."""
    modules = own_modules(model)
    heads = []
    for name in _candidates(model):
        if _is_affine(modules.get(name, model)) or name not in modules:
            heads += [name, *_twins(name, modules)]
        elif _ends_a_segmenter(name, modules):
            heads += [_first_with_the_classes(name, modules), *_twins(name, modules)]
    return list(dict.fromkeys(heads))


def _ends_a_segmenter(name: str, modules: dict[str, nn.Module]) -> bool:
    """A wider kernel is common in a backbone, so it takes a sign that the convolution scores the classes."""
    upsamples = any(isinstance(each, (nn.Upsample, *TRANSPOSED)) for each in modules.values())
    return bool(_OUTPUT_NAME.search(name)) or upsamples or name == list(modules)[-1]


def _first_with_the_classes(name: str, modules: dict[str, nn.Module]) -> str:
    """A last convolution from classes to classes is often a residual one, which the scores go around."""
    names = [other for other, each in modules.items() if isinstance(each, CONVOLUTIONS)]
    at = names.index(name)
    inputs, classes = affine_widths(modules[name])
    before = affine_widths(modules[names[at - 1]]) if at else (0, 0)
    return names[at - 1] if inputs == classes == before[1] < before[0] else name


def _twins(name: str, modules: dict[str, nn.Module]) -> list[str]:
    """The heads of deep supervision differ from the main one only in their numbers."""
    if not isinstance(modules.get(name), CONVOLUTIONS) or not _OUTPUT_NAME.search(name):
        return []
    stem = re.sub(r"\d+", "", name)
    alike = [
        other for other, each in modules.items() if re.sub(r"\d+", "", other) == stem and isinstance(each, CONVOLUTIONS)
    ]
    classes = affine_widths(modules[name])[1]
    in_series = affine_widths(modules[name])[0] == classes
    return [other for other in alike if affine_widths(modules[other])[1] == classes] if not in_series else []


def _candidates(model: nn.Module) -> list[str]:
    if hasattr(model, "pretrained_cfg") and hasattr(model, "get_classifier"):
        return _timm_heads(model)
    if lora.is_saved_whole(model):
        return _within(lora.active_copy(model), model.get_submodule(lora.active_copy(model)), several=False)
    if _is_affine(model) or isinstance(model, CONVOLUTIONS):
        return [""]
    if getattr(model, "base_model", None) is model:  # transformers' bare backbones
        wrapped = hasattr(model, "timm_model") and hasattr(model, "num_labels")
        if not wrapped and not type(model).__name__.endswith("Classification"):
            return []
    children = _children(model)
    named = [name for name in children if _HEAD_NAME.search(name) and not _FEEDER_NAME.search(name)]
    heads = [head for name in named for head in _within(name, children[name], several=True)]
    if any(not _AUXILIARY_NAME.search(head) for head in heads):
        return heads
    # No child calls itself the head, so it is in the last one, or it is an `fc` that was declared first.
    first = next(iter(children), None)
    last = first if first == "fc" and _feeds_on_the_rest(model, children) else _last(_main_children(children))
    main = [] if last is None else _within(last, children[last], several=False)
    if not main and hasattr(model, "num_labels"):  # The head may be inside the backbone, as in Perceiver.
        scoring = [
            name for name, each in own_modules(model).items() if getattr(each, "out_features", 0) == model.num_labels
        ]
        main = scoring[-1:]
    return list(dict.fromkeys(heads + main)) if main else []


def affine_widths(module: Any) -> tuple[int, int]:
    if isinstance(module, CONVOLUTIONS):
        return module.in_channels, module.out_channels
    return module.in_features, module.out_features


def own_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`named_modules` without the bottlenecks and what came with them."""
    layers = [name for name, module in model.named_modules() if isinstance(module, StochasticBottleneck)]
    layers += [name.removesuffix(".original_module") for name in layers]
    parts = tuple(prefix for name in layers for prefix in (f"{name}.", f"{name}_map."))
    modules = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(parts)}
    return {name: module for name, module in modules.items() if not lora.is_spare_copy(name)}


def _children(model: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in model.named_children() if not isinstance(child, StochasticBottleneck)}


def _is_affine(module: nn.Module) -> bool:
    """A linear layer, a 1×1 convolution, or an adapter around one."""
    if isinstance(module, CONVOLUTIONS):
        return set(module.kernel_size) == {1}
    return isinstance(module, nn.Linear) or (lora.is_adapter(module) and hasattr(module, "in_features"))


def _main_children(children: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Without auxiliary heads, a contrastive projection beside `fc`, and containers of what came before."""
    main = {}
    seen: set[nn.Parameter] = set()
    for name, child in children.items():
        weights = set(child.parameters())
        is_alias = bool(weights) and weights <= seen and next(child.children(), None) is not None
        seen |= weights
        if not (
            is_alias
            or _AUXILIARY_NAME.search(name)
            or (name.startswith("proj") and _reads_what_fc_does(child, children))
        ):
            main[name] = child
    return main


def _reads_what_fc_does(module: nn.Module, children: dict[str, nn.Module]) -> bool:
    first = next(filter(_is_affine, module.modules()), None)
    if first is None or "fc" not in children or not _is_affine(children["fc"]):
        return False
    inputs, outputs = affine_widths(children["fc"])
    return inputs == affine_widths(first)[0] != outputs


def _last(children: dict[str, nn.Module]) -> str | None:
    """The last child that has weights, unless an emptied head follows it."""
    for name, child in reversed(children.items()):
        if next(child.parameters(), None) is not None:
            return name
        if isinstance(child, nn.Identity) and (name == "fc" or _HEAD_NAME.search(name)):
            break
    return None


def _within(name: str, module: nn.Module, several: bool) -> list[str]:
    if several and isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [head for key, child in module.named_children() for head in _within(f"{name}.{key}", child, several)]
    return [f"{name}.{head}" if head else name for head in _candidates(module)]


def _feeds_on_the_rest(model: nn.Module, children: dict[str, nn.Module]) -> bool:
    """Whether no other layer takes what `fc` gives, which would make that a hidden layer."""
    others = [each for each in own_modules(model).values() if isinstance(each, (nn.Linear, *CONVOLUTIONS))][1:]
    fc = children["fc"]
    return _is_affine(fc) and all(affine_widths(each)[0] != affine_widths(fc)[1] for each in others)


def _timm_heads(model: Any) -> list[str]:
    modules = own_modules(model)
    listed = model.pretrained_cfg.get("classifier") or ()
    names = [name for name in ([listed] if isinstance(listed, str) else listed) if name in modules]
    with suppress(AttributeError):  # Some families raise it when they have no head.
        returned = model.get_classifier()
        returned = returned if isinstance(returned, tuple) else (returned,)
        names += [name for name, module in modules.items() if module in returned]
    names += [name for name in _children(model) if "aux" in name.lower()]
    heads = dict.fromkeys(head for name in names for head in _within(name, modules[name], several=True))
    # A head that was replaced by hand no longer has `num_classes` outputs.
    return [head for head in heads if affine_widths(modules[head])[1] == model.num_classes] or list(heads)
