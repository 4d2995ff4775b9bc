"""What the surrounding run imposes: low precision, several processes, tracing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def widen(x: Tensor) -> Tensor:
    """Return `x` in float32 or wider."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def no_autocast(x: Tensor) -> AbstractContextManager[Any]:
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()


def moving_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Restrict one of `nn.Module._apply`'s conversions, so that it never narrows a dtype."""

    def move(x: Tensor) -> Tensor:
        converted = convert(x)
        return converted if converted.itemsize >= x.itemsize else x.to(converted.device)

    return move


class Statistics(nn.Module):
    """A module whose buffers survive `model.half()`: a running average stalls or overflows in 16 bits."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        buffers = {name: moving_only(fn)(buffer) for name, buffer in self.named_buffers(recurse=False)}
        super()._apply(fn, recurse)
        self._buffers.update(buffers)
        return self


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_rank() -> int:
    return dist.get_rank() if distributed() else 0


def average_over_ranks(x: Tensor) -> Tensor:
    """Average `x` in place."""
    if distributed():
        dist.all_reduce(x)
        x /= dist.get_world_size()
    return x


def exporting(x: object) -> bool:
    # Under torch.compile, older versions of torch answer `is_exporting` with a constant True. Their flag is right.
    exported = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exported or torch.jit.is_tracing() or isinstance(x, torch.fx.Proxy)
