"""Which bottlenecks everything that reaches the output has to pass. Each such set bounds the information by itself."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.loaders import Batch
from .._utils.nested import logits_of, map_tensors, tensors
from ..rates import internals, lookup
from ..rates.internals import Edge

_EXAMPLES = 2


def find_cuts(model: nn.Module, batch: Batch) -> tuple[list[list[int]], list[int]]:
    """The sets of calls that no path from an input to the logits avoids, and the calls that are nearest to the logits.

    Calls are given by their places in the forward. They come from the autograd graph of two examples.
    """
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):  # Token ids take no gradient.
                hooks.enter_context(module.register_forward_hook(lambda *seen: _as_input(seen[-1])))
        rows = len(next(tensors(batch[:2])))
        args, kwargs = map_tensors(lambda x: _as_input(x[:_EXAMPLES] if x.shape[:1] == (rows,) else x), batch[:2])
        try:
            logits = logits_of(model(*args, **kwargs))
        except (RuntimeError, ValueError, IndexError):  # The first axis is not the batch's.
            args, kwargs = map_tensors(_as_input, batch[:2])
            logits = logits_of(model(*args, **kwargs))
    output = lookup.as_output(logits)
    if output is None or output.edge is None:
        return [], []
    edges = [call.edge for call in output.record.calls]
    nearest = [at for at, edge in enumerate(edges) if edge in _reached(output.edge, edges)]
    candidates = [nearest, *([at] for at in range(len(edges)) if [at] != nearest)]
    cuts = [
        cut for cut in candidates if cut and not any(map(_is_input, _reached(output.edge, [edges[at] for at in cut])))
    ]
    return cuts, nearest


def _as_input(x: Tensor) -> Tensor:
    x = x.detach().clone()
    return x.requires_grad_().clone() if x.is_floating_point() else x


def _reached(root: Edge, barriers: Collection[Any]) -> set[Edge]:
    reached = {root}
    stack = [root]
    while stack:
        edge = stack.pop()
        if edge not in barriers:
            new = {source for source in internals.inputs_of(edge.node) if source.node is not None} - reached
            reached |= new
            stack += new
    return reached


def _is_input(edge: Edge) -> bool:
    leaf = getattr(edge.node, "variable", None)
    return leaf is not None and not isinstance(leaf, nn.Parameter)
