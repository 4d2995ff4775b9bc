"""Keep bottlenecks trained, saved and in the path of the signal in a model that PEFT has adapted.

PEFT freezes a model, and saves only its adapters and the modules that it trains whole. It keeps such a module twice:
the frozen `original_module`, and a copy for each adapter in `modules_to_save`.
"""

import re
from typing import Any

from torch import nn

from .._utils import checks

_WRAPPER_PARTS = re.compile(r"(^|\.)base_model\.model(?=\.|$)|\.modules_to_save\.[^.]+")


def is_adapter(module: nn.Module) -> bool:
    return checks.comes_from(module, "peft.", "BaseTunerLayer")


def is_saved_whole(module: nn.Module) -> bool:
    return checks.comes_from(module, "peft.", "ModulesToSaveWrapper")


def is_spare_copy(name: str) -> bool:
    return "original_module" in name.split(".")


def active_copy(wrapper: Any) -> str:
    return f"modules_to_save.{wrapper.active_adapters[0]}"


def stock_name(name: str) -> str:
    """What a module is called in the model without PEFT."""
    return _WRAPPER_PARTS.sub("", name).lstrip(".")


def check_site(model: nn.Module, name: str) -> None:
    """Refuse a site that an adapter would go around."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if is_adapter(model.get_submodule(name)) or is_adapter(parent):
        module = stock_name(name.removesuffix(".base_layer"))
        raise ValueError(
            f"PEFT has an adapter on {module!r}, which would go around a bottleneck there. Leave that module out of "
            "`target_modules`, and list it in `modules_to_save` to train it whole."
        )


def check_not_bypassed(model: nn.Module, layers: list[str]) -> None:
    """Refuse a layer whose site was wrapped in an adapter afterwards."""
    for name in layers:
        site, wrapped, _ = name.partition(".base_layer.")
        if wrapped:
            check_site(model, site)


def save_with_the_adapter(model: nn.Module, name: str) -> None:
    """Have PEFT train and save a module that was added after `get_peft_model`."""
    owner, path = _adapted_model(model, name)
    if owner is None or ".modules_to_save." in name:
        return
    from peft.utils import ModulesToSaveWrapper

    for adapter in owner.active_adapters if isinstance(owner.active_adapters, list) else owner.active_adapters():
        module = model.get_submodule(name)
        if is_saved_whole(module):
            module.update(adapter)  # type: ignore[operator]
        else:
            wrapper = ModulesToSaveWrapper(module, adapter)
            wrapper.set_adapter(adapter)
            model.set_submodule(name, wrapper.train(module.training))
        config = owner.peft_config[adapter]
        config.modules_to_save = [*(config.modules_to_save or ()), stock_name(path)]


def check_saved(model: nn.Module, names: list[str]) -> None:
    """Refuse modules that PEFT has frozen, and would leave out of its checkpoints."""
    lost = [
        stock_name(path)
        for name in names
        if ".modules_to_save." not in name and (path := _adapted_model(model, name)[1])
    ]
    if lost:
        raise ValueError(
            f"PEFT would neither train nor save {lost}. Call `mireg.attach` after `get_peft_model`, or add those "
            "names to the configuration's `modules_to_save`."
        )


def _adapted_model(model: nn.Module, name: str) -> tuple[Any, str]:
    """The outermost model with adapters that the module `name` is in, and the module's name in it."""
    parts = name.split(".")
    for depth in range(len(parts)):
        module = model.get_submodule(".".join(parts[:depth]))
        if getattr(module, "peft_config", None):
            return module, ".".join(parts[depth:])
    return None, ""
