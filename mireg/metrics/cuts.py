"""Which bottlenecks everything that reaches the output has to pass. Each such set bounds the information by itself.

They are found by experiment: with the codes of a set held fixed, another input must give the same output. That needs
no gradient, so it also sees the paths through frozen and detached parts.
"""

from collections.abc import Collection
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.loaders import Batch
from .._utils.modes import own_random_stream
from .._utils.nested import logits_of, map_tensors, tensors
from ..attaching.tracking import bottlenecks

_EXAMPLES = 16


def find_cuts(model: nn.Module, batch: Batch) -> tuple[list[list[int]], list[int]]:
    """The sets of calls that no path from an input to the logits avoids, and the calls that are nearest to the logits.

    Calls are given by their places in the forward.
    """
    rows = len(next(tensors(batch[:2])))
    inputs = map_tensors(lambda x: x[:_EXAMPLES] if x.shape[:1] == (rows,) else x, batch[:2])
    try:
        expected, codes = _run(model, inputs, {})
    except (RuntimeError, ValueError, IndexError):  # The first axis is not the batch's.
        inputs = batch[:2]
        expected, codes = _run(model, inputs, {})
    others = _changed_inputs(*inputs)

    def is_cut(held: Collection[int]) -> bool:
        return _alike(_run(model, others, {at: codes[at] for at in held})[0], expected)

    def is_nearest(call: int) -> bool:
        return not _alike(_run(model, inputs, {**dict(enumerate(codes)), call: _changed(codes[call])})[0], expected)

    calls = list(range(len(codes)))
    nearest = calls if len(calls) == 1 else list(filter(is_nearest, calls))
    candidates = [nearest, *([at] for at in calls if [at] != nearest)]
    return [cut for cut in candidates if cut and is_cut(cut)], nearest


def _run(model: nn.Module, inputs: Any, held: dict[int, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The logits and every code, always with the same noise."""
    codes: list[Tensor] = []
    calls = count()

    def hold(layer: nn.Module, args: Any, code: Tensor) -> Tensor:
        codes.append(code.clone())
        return held.get(next(calls), code).clone()

    with ExitStack() as stack:
        stack.enter_context(own_random_stream(model, seed=0))
        for layer in bottlenecks(model).values():
            stack.enter_context(layer.register_forward_hook(hold))
        args, kwargs = map_tensors(torch.clone, inputs)
        return logits_of(model(*args, **kwargs)), codes


def _changed_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Padding stays where it is, because the bounds are about inputs of given lengths."""
    real = kwargs.get("attention_mask")

    def change(x: Tensor) -> Tensor:
        if x.is_floating_point() or x.dtype == torch.bool or not isinstance(real, Tensor) or real.shape != x.shape:
            return _changed(x)
        return x.masked_scatter(real.bool(), _changed(x[real.bool()]))

    others = {name: value if "mask" in name else map_tensors(change, value) for name, value in kwargs.items()}
    return map_tensors(change, args), others


def _changed(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x.flatten().roll(1).view(x.shape)
    size = x.abs().mean()
    return x + torch.randn_like(x) * size.where(size > 0, 1)


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)
