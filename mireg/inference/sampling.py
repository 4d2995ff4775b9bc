"""Turn the noise on or off, for one thread."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._utils.modes import mode
from ..attaching.tracking import require_bottlenecks, track
from ..rates.internals import uncompiled

_locks: "weakref.WeakKeyDictionary[nn.Module, threading.RLock]" = weakref.WeakKeyDictionary()


@contextmanager
def sampling(model: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Turn the bottlenecks' noise on or off, whatever the mode. BatchNorm, dropout and other threads are left alone.

    Examples:
        >>> model = mireg.attach(nn.Linear(4, 3)).eval()
        >>> x = torch.randn(2, 4)
        >>> with mireg.sampling(model):
        ...     torch.equal(model(x), model(x))
        False
    """
    before = {layer: layer.sampling.enabled for layer in require_bottlenecks(model).values()}
    try:
        for layer in before:
            layer.request_sampling(enabled)
        yield
    finally:
        for layer, was in before.items():
            layer.request_sampling(was)


@contextmanager
def observing(model: nn.Module) -> Iterator[None]:
    """Eval mode with the noise on and no gradients: how the sampled model is measured. Threads take turns."""
    require_bottlenecks(model)
    with (
        _locks.setdefault(model, threading.RLock()),
        sampling(track(model)),
        mode(model, training=False),
        torch.no_grad(),
        uncompiled(model),
    ):
        yield
