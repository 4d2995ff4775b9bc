"""Run a user's model, and leave it and the random stream as they were."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .loaders import as_arguments


@contextmanager
def mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Switch the whole model, and give each module its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    if all(was == training for was in modes.values()):
        yield
        return
    try:
        model.train(training)
        yield
    finally:
        model.train(modes[model])  # Not just the flags: LeViT, for one, drops a cache here.
        for module, was in modes.items():
            module.training = was


@contextmanager
def own_random_stream(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Restore the generators of the CPU and of the model's devices afterwards. Start them from `seed`, if given."""
    devices = {weight.device for weight in model.parameters() if weight.device.type not in ("cpu", "meta")}
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        for device in devices:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            if seed is not None and device.type in ("cuda", "mps", "xpu"):
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def dry_run(model: nn.Module, example: Any, training: bool = False) -> Any:
    """Call the model with no effect on its modes, its running statistics or the random stream."""
    normalizers = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    with mode(model, training), torch.no_grad(), own_random_stream(model), ExitStack() as stack:
        for normalizer in normalizers:
            stack.callback(setattr, normalizer, "training", normalizer.training)
            normalizer.training = False
        args, kwargs = as_arguments(example)
        return model(*args, **kwargs)
