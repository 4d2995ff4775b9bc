"""Dtypes and devices: what autocast, `model.half()` and a device without float64 impose."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from .nested import map_tensors


def widen(x: Tensor) -> Tensor:
    """Return `x` in float32 or wider."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def for_weight(x: Tensor, weight: Tensor) -> Tensor:
    """The input of a layer that has stayed in float32 inside a 16-bit model."""
    return x.float() if getattr(weight, "dtype", None) == torch.float32 else x


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    device = "cpu" if x.is_cpu else x.device.type
    return (
        torch.autocast(device, enabled=False)
        if device != "meta" and torch.is_autocast_enabled(device)
        else nullcontext()
    )


def constant(value: float, like: Tensor) -> Tensor:
    """A number as a tensor, which must not be changed. Making one would cost an operation in every step."""
    if torch.compiler.is_compiling() or type(like) is not Tensor:
        return like.new_full((), value)
    return _constant(value, like.dtype, like.device)


@lru_cache(256)
def _constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device such as Apple's MPS."""
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def in_widest_float(x: Tensor, device: torch.device) -> Tensor:
    """Move `x` to a device, without holding it in float64 on one that has none."""
    dtype = widest_float(device)
    return x.to(dtype).to(device) if dtype == torch.float32 else x.to(device).to(dtype)


def in_float64(x: Tensor) -> Tensor:
    """Return `x` in float64, on the CPU if its own device has none."""
    return x.double() if widest_float(x.device) == torch.float64 else x.cpu().double()


def without_narrowing(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Restrict one of `nn.Module._apply`'s conversions to moving a tensor or widening it."""

    def move(x: Tensor) -> Tensor:
        if x.dtype == torch.float64:
            device = convert(x.new_zeros(0, dtype=torch.float32)).device
            return in_widest_float(x, device)
        converted = convert(x)
        return converted if converted.itemsize >= x.itemsize else x.to(converted.device)

    return move


def at_least_float32(convert: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply one of `nn.Module._apply`'s conversions, with float32 in place of 16 bits."""
    converted = convert(x)
    return converted if converted.itemsize >= torch.float32.itemsize else x.to(converted.device, torch.float32)


def as_float64(values: Any) -> Tensor:
    """Numbers, tensors on any device, or nested lists of either, as one tensor on the CPU."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.as_tensor(map_tensors(lambda tensor: tensor.tolist(), values), dtype=torch.float64, device="cpu")
