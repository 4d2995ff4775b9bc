"""Attach to every timm, torchvision and transformers classifier, and check that no logit goes around a bottleneck.

Models are built on the meta device, so the size of one costs nothing. Of those that share a class and the names of
their heads, only the first is run.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from tqdm import tqdm
from transformers.models.auto import modeling_auto

import mireg
from mireg._utils.nested import tensors

from . import common

CLASSES = 7
ALIKE = "attached, with the layout of a verified one"
UNRUN = "every class-output layer has a bottleneck; not run, as the stock model fails on the meta device"
VERIFIED: set[tuple[type, tuple[str, ...]]] = set()


def bypassed(model: nn.Module, *args: Any, **kwargs: Any) -> bool:
    """Whether class logits depend on the backbone by a path that has no bottleneck, by walking the autograd graph."""
    entries, gates = set(), set()
    trainable = [module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Embedding))]
    first = trainable[0] if trainable else next(each for each in model.modules() if isinstance(each, nn.Linear))
    entries.update(id(parameter) for parameter in first.parameters())
    for layer in mireg.bottlenecks(model).values():
        layer.register_forward_hook(lambda layer, args, output: gates.add(output.grad_fn))
    output = model(*args, **kwargs)
    assert mireg.rate(output).shape == (2,)
    stack = [each.grad_fn for each in tensors(output) if each.ndim > 1 and each.shape[-1] == CLASSES]
    seen = set(gates)
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in entries:
                return True
            stack += [parent for parent, _ in node.next_functions]
    return False


def check(build: Callable[[], tuple[nn.Module, dict[str, Tensor] | Tensor]]) -> str:
    try:
        with torch.device("meta"):
            model, inputs = build()
    except Exception:
        return "not checked: the stock model does not build with default settings"
    try:
        mireg.attach(model.train())
    except ValueError as error:
        return "refused as headless" if "no classification head" in str(error) else f"failed: {error}"
    scoring = [each for each in model.modules() if getattr(each, "out_features", 0) == CLASSES]
    guarded = bool(scoring) and all(hasattr(each, "bottleneck") for each in scoring)
    layout = type(model), tuple(mireg.bottlenecks(model))
    if layout in VERIFIED:
        return ALIKE
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
    try:
        with torch.device("meta"):
            if bypassed(model, *args, **kwargs):
                return "failed: a logit goes around"
        VERIFIED.add(layout)
        return "verified"
    except Exception as error:
        try:
            with torch.device("meta"):
                mireg.detach(model)(*args, **kwargs)
        except Exception:
            return UNRUN if guarded else "failed: a class-output layer has no bottleneck"
        return f"failed: {error}"[:200]


def from_timm(name: str) -> tuple[nn.Module, Tensor]:
    model = timm.create_model(name, num_classes=CLASSES)
    return model, torch.empty(2, *model.pretrained_cfg["input_size"])


def from_torchvision(name: str) -> tuple[nn.Module, Tensor]:
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    with torch.device("cpu" if name.startswith("regnet") else "meta"):  # RegNet computes its widths with tensors.
        model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    size = 299 if name == "inception_v3" else 224
    return model.to("meta"), torch.empty(2, 3, size, size)


def from_transformers(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    model_class = getattr(transformers, name)
    config = model_class.config_class(num_labels=CLASSES)
    config.get_text_config().pad_token_id = 0
    if getattr(config, "num_hidden_layers", 0) > 12 and "Image" not in name:
        config.num_hidden_layers = 4
    if "Image" not in name:
        return model_class(config), {"input_ids": torch.ones(2, 16, dtype=torch.long)}
    size = getattr(getattr(config, "vision_config", config), "image_size", 224)
    size = size if isinstance(size, (tuple, list)) else (size, size)
    return model_class(config), {"pixel_values": torch.empty(2, 3, *size)}


def transformers_names() -> list[str]:
    tasks = "SEQUENCE", "TOKEN", "IMAGE"
    values = [
        v for task in tasks for v in getattr(modeling_auto, f"MODEL_FOR_{task}_CLASSIFICATION_MAPPING_NAMES").values()
    ]
    return sorted({name for value in values for name in ([value] if isinstance(value, str) else value)})


if __name__ == "__main__":
    arguments = common.parse(common.parser(__doc__))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results, rows = common.Results(arguments.results, "registry"), []
    for library, build, names in [
        (timm, from_timm, timm.list_models()),
        (torchvision, from_torchvision, torchvision.models.list_models(torchvision.models)),
        (transformers, from_transformers, transformers_names()),
    ]:
        label = f"{library.__name__} {library.__version__.partition('+')[0]}"
        outcomes = {}
        for name in tqdm(names, label):
            row = results.get(
                lambda library, name, build=build: {"outcome": check(lambda: build(name))}, library=label, name=name
            )
            outcomes[name] = row["outcome"]
        for outcome, count in Counter(outcomes.values()).most_common():
            listed = (
                ""
                if outcome in ("verified", ALIKE, UNRUN)
                else ", ".join(name for name in names if outcomes[name] == outcome)
            )
            rows.append([label, outcome, count, listed])
    common.publish(
        arguments, "registry", common.table(["library", "outcome", "models", "names"], rows), results.select()
    )
